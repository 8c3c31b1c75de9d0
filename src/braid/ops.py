"""The operations that models are written in, and the plain descriptions of their parameters.

A description holds lazy weights, not memory. A backend lays it out in its own way when an op first uses it, and
knows it again by identity. Tensors are opaque, with a row for each token: [rows, width].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from braid.batch import Batch
from braid.checkpoint import Weight

Tensor = TypeVar("Tensor")


@dataclass(frozen=True, eq=False)
class Linear:
    """scale * (weight x + bias)"""

    weight: Weight  # [out, in]
    bias: Weight | None = None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Norm:
    """weight * x / sqrt(mean(x^2) + eps), for each head of the weight's width."""

    weight: Weight
    eps: float


@dataclass(frozen=True, eq=False)
class Mlp:
    """down(silu(gate x) * up x)"""

    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns each head's pair (j, j + len(frequencies)) by position * frequencies[j]; later dimensions pass through."""

    head_width: int
    frequencies: NDArray[np.float32]
    amplitude: float = 1.0


@dataclass(frozen=True, eq=False)
class Router:
    """Chooses the `top_k` largest of softmax(logits), and may scale them to sum to one."""

    top_k: int
    renormalize: bool


@dataclass(frozen=True, eq=False)
class KVState:
    """The keys and values that one attention layer keeps."""

    num_heads: int
    key_width: int
    value_width: int


class Ops(Protocol[Tensor]):
    """A model passes the batch on and never reads it: a backend may record one pass and replay it for all batches."""

    def embed(self, table: Weight, batch: Batch, scale: float) -> Tensor:
        """scale * table[token] for each of the batch's tokens."""

    def take_logit_rows(self, x: Tensor, batch: Batch) -> Tensor: ...

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        """x + scale * y"""

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def linear(self, x: Tensor, *layers: Linear) -> Sequence[Tensor]:
        """One result for each layer. Their formats may differ."""

    def gated_mlp(self, x: Tensor, mlp: Mlp) -> Tensor: ...

    def rope(self, x: Tensor, rope: Rope, batch: Batch) -> Tensor: ...

    def attention(self, q: Tensor, k: Tensor, v: Tensor, state: KVState, batch: Batch, scale: float) -> Tensor:
        """Stores k and v, then attends causally. Consecutive query heads share a KV head."""

    def route(self, logits: Tensor, router: Router) -> Tensor:
        """Rows of [top_k expert numbers | their weights], best first."""

    def experts(self, x: Tensor, routing: Tensor, experts: Sequence[Mlp]) -> Tensor:
        """The weighted sum of each row's experts."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks that share a layer."""


Forward = Callable[[Ops[Tensor], Batch], Tensor]
