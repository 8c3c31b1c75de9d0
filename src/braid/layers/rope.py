"""Rotary position embeddings and the scalings that stretch them over a longer context."""

import math

import numpy as np
from numpy.typing import NDArray

from braid.checkpoint import Config
from braid.errors import BraidError
from braid.ops import Rope

# "dynamic" differs from "default" only past the model's context. "divisors" is GGUF's form of "llama3".
_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "divisors")


def rope_parameters(config: Config) -> Config:
    """Older configs keep the theta at the top level, beside a `rope_scaling` that may say `type`."""
    scaling = config.section("rope_scaling")
    parameters = scaling.with_defaults(rope_type=scaling.values.get("type")).with_defaults(
        **config.section("rope_parameters").values
    )
    outer = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    return parameters.with_defaults(
        rope_type=parameters.values.get("type"), **{key: config.values.get(key) for key in outer}
    ).with_defaults(original_max_position_embeddings=config.values.get("max_position_embeddings"))


def context_length(config: Config) -> int:
    parameters, length = rope_parameters(config), config.integer("max_position_embeddings")
    if parameters.text("rope_type", "default") in ("linear", "yarn"):
        stretched = parameters.integer("original_max_position_embeddings") * parameters.number("factor", 1.0)
        return max(length, min(int(stretched), 2**24))
    return length


def build_rope(parameters: Config, head_width: int) -> Rope:
    width = int(head_width * parameters.number("partial_rotary_factor", 1.0))
    if width % 2 or not 0 < width <= head_width:
        raise BraidError(f"{parameters.source}: a head of {head_width} cannot have a rotary part of {width}")
    theta = parameters.number("rope_theta", 10000.0, low=1.001)
    powers = theta ** (np.arange(0, width, 2, dtype=np.float32) / width).astype(np.float64)
    frequencies: NDArray[np.floating] = 1 / powers.astype(np.float32)  # rounded as in training
    amplitude = 1.0
    match parameters.choice("rope_type", _TYPES, "default"):
        case "linear":
            frequencies = frequencies / parameters.number("factor")
        case "divisors":
            frequencies = frequencies / np.array(parameters.items("divisors", float, width // 2), np.float32)
        case "llama3":
            low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
            turns = parameters.integer("original_max_position_embeddings") * frequencies / (2 * math.pi)
            frequencies = _slow(frequencies, parameters, (high - turns) / max(high - low, 1e-9))
        case "yarn":
            frequencies, amplitude = (
                _slow(frequencies, parameters, _yarn_ramp(parameters, width, theta)),
                _yarn_amplitude(parameters),
            )
    return Rope(head_width, frequencies.astype(np.float32), amplitude)


def _slow(frequencies: NDArray[np.floating], parameters: Config, shares: NDArray[np.floating]) -> NDArray[np.float32]:
    """Blends each frequency with its quotient by the scaling factor."""
    shares = np.clip(shares, 0, 1)
    return np.asarray(frequencies * (1 - shares) + frequencies / parameters.number("factor") * shares, np.float32)


def _yarn_ramp(parameters: Config, width: int, theta: float) -> NDArray[np.floating]:
    length = parameters.integer("original_max_position_embeddings")
    first, last = (  # the pairs that turn this often within the original context
        width / 2 * math.log(length / (2 * math.pi * turns), theta)
        for turns in (parameters.number("beta_fast", 32), parameters.number("beta_slow", 1))
    )
    if parameters.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return (np.arange(width // 2) - first) / (last - first or 0.001)


def _yarn_amplitude(parameters: Config) -> float:
    growth = 0.1 * math.log(max(parameters.number("factor"), 1))
    above, below = parameters.number("mscale", 0, low=0), parameters.number("mscale_all_dim", 0, low=0)
    return parameters.number(
        "attention_factor", (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    )
