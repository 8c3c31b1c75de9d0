"""From what the user typed to an open checkpoint."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from braid.checkpoint.config import Config, read_config
from braid.checkpoint.files import why_missing
from braid.checkpoint.gguf.reader import SPLIT_SUFFIX, read_gguf
from braid.checkpoint.gguf.translate import translate
from braid.checkpoint.requantize import TARGETS
from braid.checkpoint.safetensors.containers import OTHER_PARTS, mimo_scales, name_map, text_config
from braid.checkpoint.safetensors.folder import assume_weights, read_folder
from braid.checkpoint.store import WeightStore
from braid.errors import BraidError

_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w./-]+))?")
_GGUF_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # a folder or a GGUF file
    config: Config
    weights: WeightStore
    generation: Config  # the publisher's sampling defaults and end-of-sequence tokens
    metadata: Config | None  # a GGUF file's

    def quantized(self, quantization: str | None) -> "Checkpoint":
        """With its float matrices quantized as they are read."""
        return replace(self, weights=replace(self.weights, target=TARGETS[quantization])) if quantization else self


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    weights: bool = True,
    headers_into: Path | None = None,
) -> Path:
    """A local path as it is, or a Hub id (`repo` or `repo:QUANTIZATION`) once it is downloaded. With `headers_into`,
    the download goes to that folder, and its weight files are empty behind their headers."""
    if not isinstance(model, str | os.PathLike) or not model:
        raise BraidError(f"the model must be a path or a Hub id, not {model!r}")
    path = Path(os.path.expanduser(model))
    if os.path.exists(path):
        return path
    match = _HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if not match or os.path.islink(path) or match[1].endswith((".gguf", ".safetensors")):
        raise BraidError(f"{model}: no such file or folder{why_missing(path)}")
    from braid.checkpoint.hub import download  # a local model never imports a network client

    return download(match[1], match[2], revision, weights, headers_into)


def open_folder(folder: Path, config: Config, named: Path | None) -> WeightStore:
    tensors = read_folder(folder, config, named, mimo_scales)
    return WeightStore(str(folder), tensors, name_map(config, tensors), OTHER_PARTS)


def open_checkpoint(path: Path, overrides: Mapping[str, Any] | None = None, allow_bare: bool = False) -> Checkpoint:
    """Reads headers only. A *bare* checkpoint is a config with no weights."""
    overrides = overrides or {}
    if path.is_dir() and not any(path.glob("model*.safetensors*")) and (files := sorted(path.glob("*.gguf"))):
        files = [file for file in files if not file.name.startswith(("mtp-", "mmproj"))] or files
        if len({SPLIT_SUFFIX.sub("", file.name) for file in files}) > 1:
            raise BraidError(f"{path} holds several models; name one of {', '.join(file.name for file in files)}")
        path = files[0]
    if path.is_dir() or path.suffix == ".safetensors" or (path.suffix == ".json" and allow_bare):
        folder, named = (path, None) if path.is_dir() else (path.parent, path)
        whole = read_config(path if path.suffix == ".json" and named else folder / "config.json")
        config = text_config(whole, overrides)
        is_bare = allow_bare and (path.suffix == ".json" if named else not any(folder.glob("*.safetensors")))
        weights = assume_weights(config) if is_bare else open_folder(folder, config, named)
        generation = read_config(folder / "generation_config.json", optional=True)
        generation = generation.with_defaults(eos_token_id=config.values.get("eos_token_id"))
        return Checkpoint(folder, config, weights, generation, None)
    metadata, tensors = read_gguf(path)
    defaults = {ours: metadata.values.get(f"general.sampling.{theirs}") for ours, theirs in _GGUF_SAMPLING.items()}
    defaults["repetition_penalty"] = metadata.values.get("general.sampling.penalty_repeat")
    ends = (metadata.values.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    defaults["eos_token_id"] = [token for token in ends if token is not None]
    config, weights = translate(metadata, tensors)
    return Checkpoint(path, config.overridden(overrides), weights, Config(defaults, metadata.source), metadata)
