"""`Ops` that compute nothing: they write a forward pass down."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from braid.backends.native.cache import Cache
from braid.backends.native.parameters import Parameters
from braid.backends.native.replay import Call, Value
from braid.checkpoint import Weight
from braid.core.batch import Batch
from braid.ops import Collectives, Conv, DeltaRule, Experts, Hidden, KVState, Linear, Mlp, Norm, Rope, Router
from braid.ops.placement import ExpertPlacement


class Recorder:
    def __init__(self, kernels: Any, parameters: Parameters, cache: Cache, peers: Collectives[Any] | None) -> None:
        self._kernels, self._parameters, self._cache = kernels, parameters, cache
        self._peers: Any = peers
        self.calls: list[Call] = []
        self._angles: dict[Rope, Value] = {}

    def _record(self, kernel: str, *arguments: Any, width: int, key: object = None) -> Value:
        self.calls.append(Call(kernel, (*arguments, out := Value(width)), key))
        return out

    def _collective(self, function: Callable[..., Any], inputs: tuple[Value, ...], *widths: int) -> tuple[Value, ...]:
        """function(batch, *inputs) gives a tensor of each width. All are PyTorch's."""
        import torch

        def run(sources: list[Any], targets: list[Any], batch: Batch) -> None:
            results = function(batch, *(torch.from_numpy(source.read()) for source in sources))
            for target, result in zip(targets, results if len(targets) > 1 else [results], strict=False):
                target.write(result.numpy())

        self.calls.append(Call(run, (inputs, outs := tuple(map(Value, widths)))))
        return outs

    def embed(self, table: Weight, batch: Batch, scale: float, first_token: int | None = None) -> Value:
        first = -1 if first_token is None else first_token
        return self._record("embed", self._parameters.matrix(table), scale, first, width=table.num_columns)

    def take_logit_rows(self, x: Value, batch: Batch) -> Value:
        return self._record("take_logit_rows", x, width=x.width)

    def concat(self, *parts: Value) -> Value:
        return self._record("concat", parts, width=sum(part.width for part in parts))

    def spread(self, x: Value, columns: NDArray[np.integer], width: int) -> Value:
        return self._record("spread", x, columns.tolist(), width=width)

    def add(self, x: Value, y: Value, scale: float) -> Value:
        return self._record("add", x, y, scale, width=x.width)

    def sigmoid_gate(self, x: Value, gate: Value) -> Value:
        return self._record("sigmoid_gate", x, gate, width=x.width)

    def silu_gate(self, x: Value, gate: Value) -> Value:
        return self._record("silu_gate", x, gate, width=x.width)

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._record("norm", x, self._parameters.vector(norm.weight), norm.eps, width=x.width)

    def linear(self, x: Value, *layers: Linear) -> Sequence[Value]:
        if len(layers) > 1 and any(layer.weight.groups() is not None for layer in layers):
            return [self.linear(x, layer)[0] for layer in layers]  # each takes the input in its own order
        outs = tuple(Value(layer.weight.num_rows) for layer in layers)
        self.calls.append(Call("linear", (x, [self._parameters.linear(layer) for layer in layers], outs)))
        return outs

    def draft_logits(self, x: Value, head: Linear, batch: Batch, first_token: int = 0) -> Value:
        return self._record("draft_logits", x, self._parameters.linear(head), first_token, width=head.weight.num_rows)

    def gated_mlp(self, x: Value, mlp: Mlp) -> Value:
        return self._record("gated_mlp", x, self._parameters.mlp(mlp), width=x.width)

    def rope(self, x: Value, rope: Rope, batch: Batch, norm: Norm | None = None) -> Value:
        x = self.norm(x, norm) if norm else x
        if rope not in self._angles:
            frequencies = rope.frequencies.tolist()
            self._angles[rope] = self._record("rope_angles", frequencies, rope.amplitude, width=2 * len(frequencies))
        return self._record("rope", x, self._angles[rope], rope.head_width, width=x.width)

    def attention(
        self, q: Value, k: Value, v: Value, state: KVState, batch: Batch, scale: float, sinks: Weight | None = None
    ) -> Value:
        width = q.width // state.key_width * state.value_width
        scales = (state.key_scales, state.value_scales) if self._cache.spec.type == "fp8" else (None, None)
        vectors = map(self._parameters.vector, (sinks, *scales))
        return self._record("attention", q, k, v, *self._cache.places[state], scale, *vectors, width=width)

    def causal_conv(self, x: Value, conv: Conv, batch: Batch) -> Value:
        return self._record(
            "causal_conv", x, *self._cache.places[conv], self._parameters.vector(conv.weight), width=x.width
        )

    def delta_rule(self, q: Value, k: Value, v: Value, a: Value, b: Value, rule: DeltaRule, batch: Batch) -> Value:
        rates = map(self._parameters.vector, (rule.rates, rule.rate_biases))
        return self._record("delta_rule", q, k, v, a, b, *self._cache.places[rule], *rates, rule.tiled, width=v.width)

    def save_hidden(self, x: Value, state: Hidden, batch: Batch) -> None:
        self.calls.append(Call("save_hidden", (x, *self._cache.places[state])))

    def load_hidden(self, state: Hidden, batch: Batch, shift: int) -> Value:
        return self._record("load_hidden", *self._cache.places[state], shift, width=state.width)

    def route(self, logits: Value, router: Router, shared_logit: Value | None = None) -> Value:
        width = 2 * (router.top_k + (shared_logit is not None))
        return self._record("route", logits, self._parameters.router(router), shared_logit, width=width)

    def experts(self, x: Value, routing: Value, experts: Experts) -> Value:
        mlps = [self._parameters.mlp(mlp) for mlp in experts.mlps]
        return self._record("experts", x, routing, mlps, width=x.width, key=experts)

    def all_reduce(self, x: Value) -> Value:
        return self._collective(lambda _, x: self._peers.all_reduce(x), (x,), x.width)[0]

    def all_gather(self, x: Value, widths: Sequence[int]) -> Value:
        return self._collective(lambda _, x: self._peers.all_gather(x, widths), (x,), sum(widths))[0]

    def send(self, x: Value) -> None:
        self._collective(lambda _, x: self._peers.send(x), (x,))

    def receive(self, batch: Batch, width: int) -> Value:
        return self._collective(lambda batch: self._peers.receive(batch, width), (), width)[0]

    def dispatch(self, x: Value, routing: Value, placement: ExpertPlacement) -> tuple[Value, Value]:
        rows, choices = self._collective(
            lambda _, *both: self._peers.dispatch(*both, placement), (x, routing), x.width, 2
        )
        return rows, choices

    def combine(self, results: Value, routing: Value, placement: ExpertPlacement) -> Value:
        return self._collective(
            lambda _, *both: self._peers.combine(*both, placement), (results, routing), results.width
        )[0]
