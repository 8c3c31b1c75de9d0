"""`Ops` that only count what decoding one token reads from memory. A tensor is the number of experts it chose."""

from collections.abc import Callable, Sequence
from typing import Any

from braid.checkpoint import Weight
from braid.core.batch import Batch
from braid.ops import DeltaRule, Experts, Forward, KVState, Linear, Mlp, Router


def bytes_read(forward: Forward[int], num_cached_tokens: int) -> int:
    """Weights in their stored formats, and the native backend's cache."""
    counter = _Counter(num_cached_tokens)
    forward(counter, Batch.empty())
    return counter.total


class _Counter:
    def __init__(self, num_cached_tokens: int) -> None:
        self.total, self._num_cached_tokens = 0, num_cached_tokens

    def linear(self, x: int, *layers: Linear) -> Sequence[int]:
        self.total += sum(layer.weight.num_bytes for layer in layers)
        return [0] * len(layers)

    def gated_mlp(self, x: int, mlp: Mlp) -> int:
        return self.linear(x, mlp.gate, mlp.up, mlp.down)[0]

    def route(self, logits: int, router: Router, shared_logit: int | None = None) -> int:
        return router.top_k + (shared_logit is not None)

    def experts(self, x: int, routing: int, experts: Experts) -> int:
        return sum(self.gated_mlp(x, mlp) for mlp in experts.mlps[-routing:])  # a shared expert is the last

    def attention(
        self, q: int, k: int, v: int, state: KVState, batch: Batch, scale: float, sinks: Weight | None = None
    ) -> int:
        num_seen = min(self._num_cached_tokens, state.window or self._num_cached_tokens)
        self.total += 2 * num_seen * state.num_heads * (state.key_width + state.value_width)
        return 0

    def delta_rule(self, q: int, k: int, v: int, a: int, b: int, rule: DeltaRule, batch: Batch) -> int:
        self.total += 4 * rule.num_value_heads * rule.key_width * rule.value_width
        return 0

    def __getattr__(self, op: str) -> Callable[..., Any]:
        """The other ops read next to nothing."""
        return lambda *_: 0
