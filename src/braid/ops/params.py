"""Plain descriptions of the parameters of ops.

A description holds lazy weights, not memory. A backend lays it out in its own way when an op first uses it, and
knows it again by identity. A new field needs a default that means "as before": see backends/reference/overrides.py.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from braid.checkpoint import Weight
from braid.core.stack import Stack

Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid"]


@dataclass(frozen=True, eq=False)
class Linear:
    """A product with a matrix: scale * (weight x + bias)."""

    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm of each head as wide as the weight: weight * x / sqrt(mean(x^2) + eps)."""

    weight: Weight
    eps: float


@dataclass(frozen=True, eq=False)
class Mlp:
    """A gated MLP: down(activation(gate x) * up x)."""

    gate: Linear
    up: Linear
    down: Linear
    activation: Activation = "silu"

    @property
    def layers(self) -> tuple[Linear, Linear, Linear]:
        return self.gate, self.up, self.down


@dataclass(eq=False)
class Experts:
    """The experts of one layer that this rank holds. Only `Backend.replace_experts` changes them."""

    mlps: Stack[Mlp]


class ExpertWeights(Sequence[Weight]):
    """The matrices of some experts in each of several layers. They are listed only if somebody goes through them."""

    def __init__(self, numbers: Mapping[Experts, range]) -> None:
        """`numbers` says which experts of each layer are meant, whether or not this rank holds them at present."""
        self.numbers = numbers

    def held(self, experts: Experts) -> Stack[Mlp]:
        """Returns those of a layer's experts that are meant and that this rank holds."""
        meant = self.numbers.get(experts, ())
        return experts.mlps.select([number for number in experts.mlps.numbers if number in meant])

    @cached_property
    def _weights(self) -> list[Weight]:
        weights = []
        for experts, numbers in self.numbers.items():
            weights += [layer.weight for mlp in experts.mlps.select(numbers) for layer in mlp.layers]
        return weights

    def __len__(self) -> int:
        return len(self._weights)

    def __getitem__(self, index: Any) -> Any:
        return self._weights[index]


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotary position embedding.

    It turns each head's pair of columns (j, j + len(frequencies)) by position * frequencies[j], and multiplies the
    pair by `amplitude`. Later columns pass through.
    """

    head_width: int
    frequencies: NDArray[np.float32]
    amplitude: float = 1.0


@dataclass(frozen=True, eq=False)
class Router:
    """How a row chooses its experts.

    Experts' shares are the softmax, or the sigmoids, of their logits. A row takes the `top_k` best by share plus bias,
    from the `top_groups` groups whose two best are best. Their weights are the shares alone, perhaps renormalized to
    sum to one, times `scale`.
    """

    top_k: int
    renormalize: bool
    sigmoid: bool = False
    bias: Weight | None = None
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
