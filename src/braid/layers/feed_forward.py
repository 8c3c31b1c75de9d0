"""The second half of a layer: one gated MLP, or a mixture of them."""

from collections.abc import Iterator

from braid.checkpoint import Config, WeightStore
from braid.errors import BraidError
from braid.layers.parts import linear, some_inputs, some_outputs
from braid.ops import Activation, Linear, Mlp, Ops, Router, Tensor
from braid.parallel import RankLayout

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def _mlp(weights: WeightStore, hidden: int, width: int, bias: bool = False) -> Mlp:
    gate, up = (linear(weights.scope(name), width, hidden, bias) for name in ("gate_proj", "up_proj"))
    return Mlp(gate, up, linear(weights.scope("down_proj"), hidden, width, bias))


def _share(mlp: Mlp, config: Config, layout: RankLayout) -> Mlp:
    rows = layout.share(mlp.gate.weight.num_rows, "MLP rows")
    activation = _ACTIVATIONS[config.choice("hidden_act", tuple(_ACTIVATIONS), "silu")]
    return Mlp(some_outputs(mlp.gate, rows), some_outputs(mlp.up, rows), some_inputs(mlp.down, rows), activation)


def _experts(weights: WeightStore, count: int, hidden: int, width: int) -> Iterator[Mlp]:
    """Experts are stored one by one, stacked, or stacked with each one's gate above its up."""

    def unstack(name: str, rows: int, columns: int, parts: int = 1) -> list[Linear]:
        stack = weights.take(name, count, parts * rows, columns)
        return [Linear(stack.slice_rows(range(start, start + rows))) for start in range(0, stack.num_rows, rows)]

    if "gate_up_proj" in weights:
        both = unstack("gate_up_proj", width, hidden, parts=2)
        gates, ups = both[::2], both[1::2]
    elif any(name in weights for name in ("gate_proj", "up_proj", "down_proj")):
        gates, ups = unstack("gate_proj", width, hidden), unstack("up_proj", width, hidden)
    else:
        return (_mlp(weights.scope(str(expert)), hidden, width) for expert in range(count))
    return map(Mlp, gates, ups, unstack("down_proj", hidden, width))


class DenseMlp:
    def __init__(self, weights: WeightStore, config: Config, layout: RankLayout) -> None:
        hidden, width = config.integer("hidden_size"), config.integer("intermediate_size")
        self.mlp = _share(_mlp(weights, hidden, width, config.flag("mlp_bias", False)), config, layout)

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return ops.all_reduce(ops.gated_mlp(x, self.mlp))


class MixtureOfExperts:
    def __init__(
        self, weights: WeightStore, config: Config, layout: RankLayout, count: int, width: int, router: Router
    ) -> None:
        group_size, rest = divmod(count, router.num_groups)
        if (
            rest
            or router.top_k > router.top_groups * group_size
            or (group_size < 2 and router.top_groups < router.num_groups)
        ):
            raise BraidError(
                f"{config.source}: a token cannot choose {router.top_k} of {count} experts "
                f"from {router.top_groups} of {router.num_groups} groups"
            )
        hidden = config.integer("hidden_size")
        self.router = router
        self.gates = [linear(weights.scope("gate"), count, hidden)]
        experts = list(_experts(weights.scope("experts"), count, hidden, width))
        if shared_width := config.integer("shared_expert_intermediate_size", 0, low=0):
            self.gates.append(linear(weights.scope("shared_expert_gate"), 1, hidden))
            experts.append(_mlp(weights.scope("shared_expert"), hidden, shared_width))
        self.experts = [_share(mlp, config, layout) for mlp in experts]
        self.routed_weights = [layer.weight for mlp in self.experts[:count] for layer in (mlp.gate, mlp.up, mlp.down)]

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        logits, *shared_logit = ops.linear(x, *self.gates)
        return ops.all_reduce(ops.experts(x, ops.route(logits, self.router, *shared_logit), self.experts))
