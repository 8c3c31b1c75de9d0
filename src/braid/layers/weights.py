"""Takes the weights of the smallest parts from a checkpoint."""

from braid.checkpoint import Config, WeightStore
from braid.ops import Linear, Norm


def linear(weights: WeightStore, num_outputs: int, num_inputs: int, bias: bool = False, scale: float = 1.0) -> Linear:
    weight = weights.take("weight", num_outputs, num_inputs)
    bias = bias or (weights.is_packed() and "bias" in weights)  # some packers give every layer one
    return Linear(weight, weights.take("bias", num_outputs) if bias else None, scale)


def norm(weights: WeightStore, config: Config, width: int) -> Norm:
    weight = weights.take("weight", width)
    if config.flag("zero_centred_norms", False):
        weight = weight.map(lambda values: 1 + values)
    return Norm(weight, config.number("rms_norm_eps", 1e-6, low=0))
