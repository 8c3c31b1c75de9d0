"""Takes the weights of the smallest parts from a checkpoint."""

import numpy as np
from numpy.typing import NDArray

from braid.checkpoint import Config, WeightStore
from braid.ops import Linear, Norm


def linear(weights: WeightStore, num_outputs: int, num_inputs: int, bias: bool = False, scale: float = 1.0) -> Linear:
    weight = weights.take("weight", num_outputs, num_inputs)
    bias = bias or (weights.is_packed() and "bias" in weights)  # some packers give every layer one
    return Linear(weight, weights.take("bias", num_outputs) if bias else None, scale)


def some_outputs(layer: Linear, outputs: range | NDArray[np.integer]) -> Linear:
    if isinstance(outputs, range) and len(outputs) == layer.weight.num_rows:
        return layer
    rows = np.asarray(outputs)
    return Linear(layer.weight.reorder(rows), layer.bias and layer.bias.reorder(rows), layer.scale)


def some_inputs(layer: Linear, inputs: range) -> Linear:
    """One term of a sum over ranks. The first term has the bias."""
    if len(inputs) == layer.weight.num_columns:
        return layer
    return Linear(layer.weight.slice_columns(inputs), None if inputs.start else layer.bias, layer.scale)


def norm(weights: WeightStore, config: Config, width: int) -> Norm:
    weight = weights.take("weight", width)
    if config.flag("zero_centred_norms", False):
        weight = weight.map(lambda values: 1 + values)
    return Norm(weight, config.number("rms_norm_eps", 1e-6, low=0))
