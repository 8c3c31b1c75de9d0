"""The second half of a layer: one gated MLP, or a mixture of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from braid.checkpoint import Config, WeightStore
from braid.errors import BraidError
from braid.layers.sharded import Inputs, can_cut, some_inputs, some_outputs, total
from braid.layers.weights import linear
from braid.ops import Activation, Experts, Linear, Mlp, Ops, Router, Tensor
from braid.ops.placement import ExpertPlacement
from braid.ops.sharding import LayoutError, RankLayout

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


def _activation(config: Config) -> Activation:
    return _ACTIVATIONS[config.choice("hidden_act", tuple(_ACTIVATIONS), "silu")]


def _share(mlp: Mlp, layout: RankLayout) -> Mlp | None:
    """None if it would cut a quantized block."""
    if layout.tensor_size == 1:
        return mlp
    parts = layout.parts(mlp.gate.weight.num_rows)
    if not can_cut(mlp.down, parts):
        return None
    rows = parts[layout.tensor_rank]
    return Mlp(some_outputs(mlp.gate, rows), some_outputs(mlp.up, rows), some_inputs(mlp.down, rows), mlp.activation)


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
        whole = replace(_mlp(weights, hidden, width, config.flag("mlp_bias", False)), activation=_activation(config))
        self.layout, self.mlp = layout, _share(whole, layout)
        if self.mlp is None:
            if whole.activation != "silu":
                raise LayoutError(f"{whole.down.weight.name} cannot be cut inside a {whole.down.weight.format} block")
            parts = layout.parts(width)
            self.widening = [some_outputs(layer, parts[layout.tensor_rank]) for layer in (whole.up, whole.gate)]
            self.down = Inputs(whole.down, layout, parts)

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        if self.mlp is None:
            return self.down(ops, ops.silu_gate(*ops.linear(x, *self.widening)))
        return total(ops, ops.gated_mlp(x, self.mlp), self.layout)


class MixtureOfExperts:
    """Each rank has a slice of every expert, or some whole ones if the layout says so or slices would cut blocks."""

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
        self.router, self.layout, self.count = router, layout, count
        self.gates = [linear(weights.scope("gate"), count, hidden)]
        experts = list(_experts(weights.scope("experts"), count, hidden, width))
        if shared_width := config.integer("shared_expert_intermediate_size", 0, low=0):
            self.gates.append(linear(weights.scope("shared_expert_gate"), 1, hidden))
            experts.append(_mlp(weights.scope("shared_expert"), hidden, shared_width))
        activation = _activation(config)
        self._whole = [Mlp(mlp.gate, mlp.up, mlp.down, activation) for mlp in experts]
        shares = [] if layout.whole_experts else [_share(mlp, layout) for mlp in self._whole]
        self.placement = None if shares and all(shares) else ExpertPlacement(count, layout)
        self.experts = Experts(self.placed(self.placement) if self.placement else [mlp for mlp in shares if mlp])

    def placed(self, placement: ExpertPlacement) -> list[Mlp]:
        return [self._whole[expert] for expert in placement.own_experts] + self._whole[self.count :]

    @property
    def candidates(self) -> Sequence[Mlp]:
        """All that this rank may come to hold, with the shared expert last."""
        return self._whole if self.placement else self.experts.mlps

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        logits, *shared_logit = ops.linear(x, *self.gates)
        routing = ops.route(logits, self.router, *shared_logit)
        if self.placement is None:
            return total(ops, ops.experts(x, routing, self.experts), self.layout)
        results = ops.experts(*ops.dispatch(x, routing, self.placement), self.experts)
        return ops.combine(results, routing, self.placement)
