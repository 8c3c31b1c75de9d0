"""`Ops` that compute nothing: they write a forward pass down, and plan its buffers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from braid.backends.native.cache import Cache
from braid.backends.native.parameters import Parameters
from braid.batch import Batch
from braid.checkpoint import Weight
from braid.ops import Conv, DeltaRule, Hidden, KVState, Linear, Mlp, Norm, Rope, Router


@dataclass(eq=False)
class Value:
    """A tensor of the recorded pass. Its row count is known only at replay."""

    width: int


class Recorder:
    def __init__(self, kernels: Any, parameters: Parameters, cache: Cache) -> None:
        self._kernels, self._parameters, self._cache = kernels, parameters, cache
        self._calls: list[tuple[str, tuple[Any, ...]]] = []  # functions of csrc/kernels/ops.h, with their arguments
        self._angles: dict[Rope, Value] = {}

    def _record(self, kernel: str, *arguments: Any, width: int) -> Value:
        out = Value(width)
        self._calls.append((kernel, (*arguments, out)))
        return out

    @property
    def op_names(self) -> list[str]:
        return [kernel for kernel, _ in self._calls]

    def finish(self, result: Value) -> tuple[Any, Any]:
        """The program and the buffer of its result. A buffer passes to a later value of its width once it is dead."""
        uses = [[each for argument in arguments for each in _values(argument)] for _, arguments in self._calls]
        last_use = {value: index for index, values in enumerate(uses) for value in values} | {result: len(uses)}
        buffers: dict[Value, Any] = {}
        spare: dict[int, list[Any]] = defaultdict(list)

        def bind(argument: Any) -> Any:
            if isinstance(argument, Value):
                if argument not in buffers:
                    free = spare[argument.width]
                    buffers[argument] = free.pop() if free else self._kernels.Tensor(argument.width)
                return buffers[argument]
            return [bind(value) for value in _values(argument)] or argument

        ops = []
        for index, (kernel, arguments) in enumerate(self._calls):
            ops.append(getattr(self._kernels, kernel)(*map(bind, arguments)))
            for value in dict.fromkeys(uses[index]):
                if last_use[value] == index:
                    spare[value.width].append(buffers[value])
        return self._kernels.Program(ops), buffers[result]

    def embed(self, table: Weight, batch: Batch, scale: float) -> Value:
        return self._record("embed", self._parameters.matrix(table), scale, width=table.num_columns)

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
        self._calls.append(("linear", (x, [self._parameters.linear(layer) for layer in layers], outs)))
        return outs

    def draft_logits(self, x: Value, head: Linear, batch: Batch) -> Value:
        return self._record("draft_logits", x, self._parameters.linear(head), width=head.weight.num_rows)

    def gated_mlp(self, x: Value, mlp: Mlp) -> Value:
        return self._record("gated_mlp", x, self._parameters.mlp(mlp), width=x.width)

    def rope(self, x: Value, rope: Rope, batch: Batch) -> Value:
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
        self._calls.append(("save_hidden", (x, *self._cache.places[state])))

    def load_hidden(self, state: Hidden, batch: Batch, shift: int) -> Value:
        return self._record("load_hidden", *self._cache.places[state], shift, width=state.width)

    def route(self, logits: Value, router: Router, shared_logit: Value | None = None) -> Value:
        width = 2 * (router.top_k + (shared_logit is not None))
        return self._record("route", logits, self._parameters.router(router), shared_logit, width=width)

    def experts(self, x: Value, routing: Value, experts: Sequence[Mlp]) -> Value:
        return self._record("experts", x, routing, [self._parameters.mlp(mlp) for mlp in experts], width=x.width)

    def all_reduce(self, x: Value) -> Value:
        return x


def _values(argument: Any) -> tuple[Value, ...]:
    """Several values are passed as a tuple; lists hold parameters."""
    return (argument,) if isinstance(argument, Value) else argument if isinstance(argument, tuple) else ()
