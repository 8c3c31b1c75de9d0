"""The list of families, and the two steps that go by it: opening a checkpoint and building its model."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from braid.checkpoint import Checkpoint, read_checkpoint
from braid.layers.decoder import Decoder
from braid.models.family import Family
from braid.ops.sharding import RankLayout

# The files beside this one. Each has a tuple FAMILIES.
_FILES = (
    "llama",
    "qwen2",
    "qwen3",
    "qwen3_next",
    "mimo",
    "granite",
    "mistral",
    "glm4_moe",
)

FAMILIES: dict[str, Family] = {
    family.model_type: family for name in _FILES for family in importlib.import_module(f"braid.models.{name}").FAMILIES
}


def open_checkpoint(path: Path, overrides: Mapping[str, Any] | None = None, allow_bare: bool = False) -> Checkpoint:
    """Reads a checkpoint's headers. With `allow_bare`, a config with no weights beside it will do."""
    return read_checkpoint(path, FAMILIES, overrides or {}, allow_bare)


def family_of(checkpoint: Checkpoint) -> Family:
    return FAMILIES[checkpoint.config.choice("model_type", tuple(FAMILIES))]


def build_model(checkpoint: Checkpoint, layout: RankLayout) -> Decoder:
    """Describes one rank's share of the model, and checks that it has a place for every tensor."""
    model = family_of(checkpoint).build(checkpoint.weights, checkpoint.config, layout)
    checkpoint.weights.check_all_taken()
    return model
