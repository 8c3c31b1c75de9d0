"""Finds the draft head that a speculative config asks for, and gives it to the model."""

import logging
from dataclasses import replace
from pathlib import Path

from braid.checkpoint import Checkpoint, WeightStore, locate, open_checkpoint
from braid.checkpoint.config import read_config
from braid.checkpoint.gguf.reader import mtp_files
from braid.checkpoint.loading import open_folder
from braid.checkpoint.safetensors.containers import MTP_PART
from braid.config.speculative import SpeculativeConfig
from braid.errors import BraidError
from braid.layers.decoder import Decoder
from braid.models import mimo, qwen3_next
from braid.models.heads.eagle3 import Eagle3
from braid.models.heads.mtp import MtpHead
from braid.ops.sharding import RankLayout

logger = logging.getLogger("braid")

# For each family, its layers, and whether they read the hidden state after the final norm.
_MTP = dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), (qwen3_next.build_mtp, True))
_MTP["mimo_v2_flash"] = (mimo.build_mtp, False)


def _belongs(head: Checkpoint, target: Checkpoint) -> bool:
    keys = ("model_type", "hidden_size", "num_hidden_layers")
    return all(head.config.values.get(key) == target.config.values.get(key) for key in keys)


def _beside(target: Checkpoint) -> Checkpoint | None:
    """The `mtp-*.gguf` next to a GGUF model that fits it, with the most similar name."""
    for path in map(Path, mtp_files(target.path, target.path.parent.glob("mtp-*")) if target.metadata else ()):
        try:
            if _belongs(head := open_checkpoint(path), target):
                return head
        except BraidError as error:
            logger.warning("not drafting with %s: %s", path, error)
    return None


def _mtp_source(target: Checkpoint, config: SpeculativeConfig) -> Checkpoint | None:
    family = target.config.text("model_type")
    if config.model:
        source: Checkpoint | None = open_checkpoint(locate(config.model, config.revision))
    else:
        source = target if target.weights.has_part(MTP_PART) or family not in _MTP else _beside(target)
    if source and family in _MTP and source.weights.has_part(MTP_PART) and _belongs(source, target):
        return source
    if config.is_optional:
        return None
    raise BraidError(
        f"{config.model or target.path} has no MTP head for this model; "
        'speculative_config can name an mtp-*.gguf or EAGLE-3 "model", or the method "ngram"'
    )


def add_draft_head(
    model: Decoder, target: Checkpoint, config: SpeculativeConfig, layout: RankLayout
) -> tuple[SpeculativeConfig, WeightStore | None]:
    """Returns the config with its method settled, and the head's weights if they are not among the model's."""
    if config.num_speculative_tokens == 0 or config.method == "ngram":
        return config, None
    layout = layout.within_stage()  # so that each replica drafts as much as it likes
    if config.model and config.method != "mtp":
        path = locate(config.model, config.revision)
        folder, named = (path, None) if path.is_dir() else (path.parent, path)
        if path.suffix == ".gguf" and config.method:
            raise BraidError(f"{path}: EAGLE-3 heads load from safetensors, not from GGUF")
        outer = None if path.suffix == ".gguf" else read_config(folder / "config.json", optional=not config.method)
        if outer and (config.method or "draft_vocab_size" in outer):
            weights = replace(
                open_folder(folder, outer.with_defaults(model_type="llama"), named), target=target.weights.target
            )
            model.draft_head = Eagle3(weights, outer, layout, model)
            weights.check_all_taken()
            return replace(config, method="eagle3"), weights
    if (source := _mtp_source(target, config)) is None:
        return config, None
    config, (build, after_norm) = replace(config, method="mtp"), _MTP[target.config.text("model_type")]
    weights = replace(source.weights, target=target.weights.target)
    # A GGUF head takes the model's overrides, but its own file says how its norms are stored.
    layers = build(weights, target.config if bool(source.metadata) == bool(target.metadata) else source.config, layout)
    weights.check_all_taken(MTP_PART)
    after_norm = after_norm if config.hidden_after_norm is None else config.hidden_after_norm
    model.draft_head = MtpHead(model, layers[: config.max_drafts], after_norm)
    return config, None if source is target else weights
