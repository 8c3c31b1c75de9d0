"""Finds the text model in a folder: its config among others, and its tensors under their stored names."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from braid.checkpoint.config import Config
from braid.checkpoint.safetensors.folder import read_folder
from braid.checkpoint.safetensors.quantized import FindScaleRows
from braid.checkpoint.store import MTP_PART, WeightStore

VISION_PART = "the vision encoder"
AUDIO_PART = "the audio encoder"

_INHERITED_KEYS = ("tie_word_embeddings", "quantization_config")  # a container's outrank its text config's


class Prefixes(NamedTuple):
    """Where a container keeps the text model."""

    model: str  # stands for "model."
    top: str  # comes before the other names, such as "lm_head"


_USUAL_PREFIXES = (Prefixes("model.", ""), Prefixes("model.language_model.", ""))
_USUAL_PARTS = {VISION_PART: ("model.visual.", "visual."), AUDIO_PART: ("audio_tower.",)}


@dataclass(frozen=True, kw_only=True)
class FolderConventions:
    """How one family's folders differ from a plain text model's. The defaults say that they do not."""

    # The model types under which the family is also saved, each with the keys that lead to its text config.
    containers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    prefixes: Sequence[Prefixes] = ()  # besides the usual ones
    other_parts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # that do not run, by their prefixes
    mtp_prefixes: Callable[[Config], tuple[str, ...]] = lambda config: ("mtp.", "model.mtp.")
    # Other ways to name the tensors, the publisher's first. Each replaces some pieces of the names that models use.
    respellings: Sequence[Mapping[str, str]] = ()
    # Config keys that have another spelling, which outranks them. Overriding such a key removes the other.
    outranking_keys: Mapping[str, str] = field(default_factory=dict)
    find_scale_rows: FindScaleRows = lambda config, layers, name: None


def text_config(whole: Config, conventions: FolderConventions, overrides: Mapping[str, Any]) -> Config:
    """Returns the text model's config.

    An override may name one of its keys by itself, or inside the container's keys.
    """
    whole = whole.overridden(overrides)
    text = whole
    inherited: dict[str, Any] = {}
    for key in conventions.containers.get(whole.text("model_type"), ()):
        inherited |= {name: text.values[name] for name in _INHERITED_KEYS if name in text}
        if key in text:
            text = text.section(key)
    values = {"eos_token_id": whole.values.get("eos_token_id"), **text.values, **inherited}
    for key, outranking in conventions.outranking_keys.items():
        if key in overrides:
            values.pop(outranking, None)
    return Config(values, text.source).overridden(overrides)


def open_folder(folder: Path, config: Config, named: Path | None, conventions: FolderConventions) -> WeightStore:
    """Lists a folder's weights. `named` is a file in it that the user pointed at."""
    tensors = read_folder(folder, config, named, conventions.find_scale_rows)
    other_parts: dict[str, tuple[str, ...]] = dict(_USUAL_PARTS)
    for part, prefixes in conventions.other_parts.items():
        other_parts[part] = (*other_parts.get(part, ()), *prefixes)
    other_parts[MTP_PART] = conventions.mtp_prefixes(config)
    return WeightStore(str(folder), tensors, _name_translator(tensors, conventions), other_parts)


def _name_translator(stored: Collection[str], conventions: FolderConventions) -> Callable[[str], str]:
    """Returns the function from the names that models use to the stored ones."""
    prefixes = _find_prefixes(stored, (*_USUAL_PREFIXES, *conventions.prefixes))

    def stored_name(name: str) -> str:
        name = prefixes.model + name.removeprefix("model.") if name.startswith("model.") else prefixes.top + name
        if not conventions.respellings or name in stored:
            return name
        candidates = [_respelled(name, pieces) for pieces in conventions.respellings]
        return next((candidate for candidate in candidates if candidate in stored), candidates[0])

    return stored_name


def _respelled(name: str, pieces: Mapping[str, str]) -> str:
    for piece, replacement in pieces.items():
        name = name.replace(piece, replacement)
    return name


def _find_prefixes(stored: Collection[str], candidates: Sequence[Prefixes]) -> Prefixes:
    """Tells the prefixes from the tensors' names, since configs do not say."""
    for prefixes in candidates:
        if any(name.startswith(f"{prefixes.model}layers.") for name in stored):
            return prefixes
    return candidates[0]
