"""A rank's share of a product, a vocabulary or a set of heads. On a single rank each is just the whole."""

import numpy as np
from numpy.typing import NDArray

from braid.checkpoint import Weight
from braid.core.batch import Batch
from braid.ops import Linear, Ops, Tensor
from braid.ops.sharding import RankLayout

Rows = NDArray[np.integer]


def head_rows(heads: range | list[int], width: int) -> Rows:
    return np.ravel(np.array(heads)[:, None] * width + np.arange(width))


def needed_heads(partners: list[int], tiled: bool = False) -> list[int]:
    """The key heads to hold, given that of each of a rank's query or value heads. Several ranks may hold the same.
    Where the heads do not share them equally, each has a copy of its own."""
    distinct = list(dict.fromkeys(partners))
    expected = (np.tile if tiled else np.repeat)(distinct, len(partners) // len(distinct))
    return distinct if expected.tolist() == partners else partners


def some_outputs(layer: Linear, outputs: range | Rows) -> Linear:
    if not isinstance(outputs, range) and (np.diff(outputs) == 1).all():
        outputs = range(int(outputs[0]), int(outputs[-1]) + 1)
    if isinstance(outputs, range) and len(outputs) == layer.weight.num_rows:
        return layer
    weight = layer.weight.slice_rows(outputs) if isinstance(outputs, range) else layer.weight.reorder(outputs)
    return Linear(weight, layer.bias and layer.bias.reorder(np.asarray(outputs)), layer.scale)


def some_inputs(layer: Linear, inputs: range) -> Linear:
    """One term of a sum over ranks. The first term has the bias."""
    if len(inputs) == layer.weight.num_columns:
        return layer
    return Linear(layer.weight.slice_columns(inputs), None if inputs.start else layer.bias, layer.scale)


def can_cut(layer: Linear, parts: list[range]) -> bool:
    return all(layer.weight.can_cut(part.start) for part in parts)


def total(ops: Ops[Tensor], x: Tensor, layout: RankLayout) -> Tensor:
    return ops.all_reduce(x) if layout.tensor_size > 1 else x


def joined(ops: Ops[Tensor], x: Tensor, parts: list[range]) -> Tensor:
    return ops.all_gather(x, [len(part) for part in parts]) if len(parts) > 1 else x


class Outputs:
    """A product that each rank computes some outputs of, from the whole input."""

    def __init__(self, whole: Linear, layout: RankLayout) -> None:
        self.parts = layout.parts(whole.weight.num_rows)
        self.own = self.parts[layout.tensor_rank]
        self.layer = some_outputs(whole, self.own)

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return joined(ops, ops.linear(x, self.layer)[0], self.parts)

    def draft_logits(self, ops: Ops[Tensor], x: Tensor, batch: Batch) -> Tensor:
        return joined(ops, ops.draft_logits(x, self.layer, batch, self.own.start), self.parts)


class Inputs:
    """A product that each rank has some inputs of. Where those would cut a quantized block, the ranks exchange their
    inputs and divide the outputs instead, which takes one more collective."""

    def __init__(self, whole: Linear, layout: RankLayout, parts: list[range] | None = None) -> None:
        """By default the parts are equal."""
        width = whole.weight.num_columns // layout.tensor_size
        self.layout = layout
        self.parts = parts or [range(start, start + width) for start in range(0, whole.weight.num_columns, width)]
        self.layer: Linear | Outputs = (
            some_inputs(whole, self.parts[layout.tensor_rank]) if can_cut(whole, self.parts) else Outputs(whole, layout)
        )

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        if isinstance(self.layer, Outputs):
            return self.layer(ops, joined(ops, x, self.parts))
        return total(ops, ops.linear(x, self.layer)[0], self.layout)


class Embedding(Outputs):
    """The same rows as an output head has, so that it can be one too."""

    def __init__(self, table: Weight, layout: RankLayout, logit_scale: float = 1.0) -> None:
        super().__init__(Linear(table, scale=logit_scale), layout)
        self.width = table.num_columns

    def look_up(self, ops: Ops[Tensor], batch: Batch, scale: float = 1.0) -> Tensor:
        if len(self.parts) == 1:
            return ops.embed(self.layer.weight, batch, scale)
        return ops.all_reduce(ops.embed(self.layer.weight, batch, scale, self.own.start))
