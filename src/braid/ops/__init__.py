"""The operations that models are written in, and the plain descriptions of their parameters.

A description holds lazy weights, not memory. A backend lays it out in its own way when an op first uses it, and
knows it again by identity. Tensors are opaque, with a row for each token: [rows, width].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from braid.checkpoint import Weight
from braid.core.batch import Batch, Unit
from braid.ops.placement import ExpertPlacement

Tensor = TypeVar("Tensor")
Activation = Literal["silu", "gelu", "gelu_tanh"]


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
    """down(activation(gate x) * up x)"""

    gate: Linear
    up: Linear
    down: Linear
    activation: Activation = "silu"


@dataclass(eq=False)
class Experts:
    """Those that this rank holds. Only `Backend.replace_experts` changes them."""

    mlps: Sequence[Mlp]


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns each head's pair (j, j + len(frequencies)) by position * frequencies[j]; later dimensions pass through."""

    head_width: int
    frequencies: NDArray[np.float32]
    amplitude: float = 1.0


@dataclass(frozen=True, eq=False)
class Router:
    """Experts' shares are the softmax, or the sigmoids, of their logits. A row takes the `top_k` best by share plus
    bias, from the `top_groups` groups whose two best are best. Their weights are the shares alone, perhaps
    renormalized to sum to one, times `scale`."""

    top_k: int
    renormalize: bool
    sigmoid: bool = False
    bias: Weight | None = None
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class KVState:
    """The keys and values that one attention layer keeps."""

    num_heads: int
    key_width: int
    value_width: int
    window: int | None = None  # the keys that a query sees, its own included
    # An FP8 cache holds x / scale. There is a scale for each head, or else it is 1.
    key_scales: Weight | None = None
    value_scales: Weight | None = None
    first_position: int = 0  # earlier ones hold nothing

    @property
    def unit(self) -> Unit:
        return Unit.PAGE if self.window is None else Unit.WINDOW_PAGE


@dataclass(frozen=True, eq=False)
class Conv:
    """silu of each channel's weighted sum over the latest tokens. Its state is their inputs."""

    weight: Weight  # [channels, taps], oldest first
    unit = Unit.SLOT


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaRule:
    """Each value head keeps a matrix S [key_width, value_width]. With k of length 1 and q of length key_width^-0.5:

    S *= exp(-rate * softplus(a + rate_bias));  S += outer(k, sigmoid(b) * (v - k S));  output = q S
    """

    num_key_heads: int
    key_width: int
    value_width: int
    rates: Weight  # [value heads]
    rate_biases: Weight
    tiled: bool = False  # value head h takes key head h % num_key_heads, instead of sharing one with its neighbours
    unit = Unit.SLOT

    @property
    def num_value_heads(self) -> int:
        return self.rates.num_columns


@dataclass(frozen=True, eq=False)
class Hidden:
    """The hidden states that a draft head reads. Each page keeps its last `depth`, for whoever resumes after it."""

    width: int
    depth: int
    unit = Unit.PAGE


State = KVState | Conv | DeltaRule | Hidden


class Collectives(Protocol[Tensor]):
    """The ops between ranks. A model on one rank uses none of them."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks of a stage, in their order."""

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """The tensors of a stage's ranks, which are this wide, side by side."""

    def send(self, x: Tensor) -> None:
        """To the next stage. x has a row for each token."""

    def receive(self, batch: Batch, width: int) -> Tensor: ...

    def dispatch(self, x: Tensor, routing: Tensor, placement: ExpertPlacement) -> tuple[Tensor, Tensor]:
        """A row for each choice of one of this rank's experts, by any replica, and a routing to that expert alone."""

    def combine(self, results: Tensor, routing: Tensor, placement: ExpertPlacement) -> Tensor:
        """Returns the results of the latest dispatch, and gives the weighted sum of this replica's own."""


class Ops(Collectives[Tensor], Protocol[Tensor]):
    """A model passes the batch on and never reads it: a backend may record one pass and replay it for all batches."""

    def embed(self, table: Weight, batch: Batch, scale: float, first_token: int | None = None) -> Tensor:
        """scale * table[token] for each of the batch's tokens. A table with a `first_token` is a part of the
        vocabulary, and gives zeros for the rest."""

    def take_logit_rows(self, x: Tensor, batch: Batch) -> Tensor: ...

    def concat(self, *parts: Tensor) -> Tensor:
        """Side by side."""

    def spread(self, x: Tensor, columns: NDArray[np.integer], width: int) -> Tensor:
        """Column j of x at columns[j], and -inf elsewhere."""

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        """x + scale * y"""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate)"""

    def silu_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * silu(gate)"""

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def linear(self, x: Tensor, *layers: Linear) -> Sequence[Tensor]:
        """One result for each layer. Their formats may differ."""

    def draft_logits(self, x: Tensor, head: Linear, batch: Batch, first_token: int = 0) -> Tensor:
        """As `linear`, except that outputs outside the batch's head strips may be -inf."""

    def gated_mlp(self, x: Tensor, mlp: Mlp) -> Tensor: ...

    def rope(self, x: Tensor, rope: Rope, batch: Batch, norm: Norm | None = None) -> Tensor:
        """After the norm of each head, if there is one. x has a row for each token, or for each logit row."""

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, state: KVState, batch: Batch, scale: float, sinks: Weight | None = None
    ) -> Tensor:
        """Stores k and v, then attends causally. Consecutive query heads share a KV head. A head's sink is one more
        score in its softmax, with no value. If q has only the logit rows, so has the result."""

    def causal_conv(self, x: Tensor, conv: Conv, batch: Batch) -> Tensor: ...

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, rule: DeltaRule, batch: Batch
    ) -> Tensor: ...

    def save_hidden(self, x: Tensor, state: Hidden, batch: Batch) -> None:
        """x has a row for each token, or for each logit row."""

    def load_hidden(self, state: Hidden, batch: Batch, shift: int) -> Tensor:
        """For each token, the state that was saved `shift` positions before it."""

    def route(self, logits: Tensor, router: Router, shared_logit: Tensor | None = None) -> Tensor:
        """Rows of [expert numbers | their weights], best first. A shared expert comes last, is numbered after the
        others, and weighs sigmoid(shared_logit)."""

    def experts(self, x: Tensor, routing: Tensor, experts: Experts) -> Tensor:
        """The weighted sum of each row's experts."""


Forward = Callable[[Ops[Tensor], Batch], Tensor]
