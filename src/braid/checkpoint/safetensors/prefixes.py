"""Tells from the tensors' names where a folder keeps the text model, and what else it holds. Configs do not say."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from braid.checkpoint.store import AUDIO_PART, VISION_PART

_UNKNOWN_PART = "what the model has no place for"
_PARTS_BY_WORD = {"visual": VISION_PART, "vision": VISION_PART, "audio": AUDIO_PART}
_FIRST_NORM = "layers.0.input_layernorm.weight"
_HEAD = re.compile(r"((?:\w+\.)*)lm_head\.\w+")


class Prefixes(NamedTuple):
    """Where a container keeps the text model."""

    model: str  # stands for "model."
    top: str  # comes before the other names, such as "lm_head"

    def stored(self, name: str) -> str:
        """Returns the stored form of a name that models use."""
        return self.model + name.removeprefix("model.") if name.startswith("model.") else self.top + name

    def of_text_model(self) -> tuple[str, ...]:
        """Returns how the stored names of the text model's modules begin."""
        return tuple(map(self.stored, ("model.layers.", "model.embed_tokens.", "model.norm.", "lm_head.")))


_USUAL = (Prefixes("model.", ""), Prefixes("model.language_model.", ""))


def find_prefixes(stored: Collection[str], further: Sequence[Prefixes]) -> Prefixes:
    """Returns the usual prefixes or the further ones, or else whatever a wrapper has put before the layers."""
    for prefixes in (*_USUAL, *further):
        layers = f"{prefixes.model}layers."
        if any(name.startswith(layers) for name in stored):
            return prefixes
    starts = [name.removesuffix(_FIRST_NORM) for name in stored if name.endswith(_FIRST_NORM)]
    starts = [start for start in starts if f"{start}norm.weight" in stored and not start.endswith("mtp.")]
    if len(starts) != 1:
        return _USUAL[0]
    tops = [match[1] for name in stored if "lm_head." in name and (match := _HEAD.fullmatch(name))]
    return Prefixes(starts[0], max((top for top in tops if starts[0].startswith(top)), key=len, default=""))


def extra_parts(
    stored: Collection[str], prefixes: Prefixes, known: Mapping[str, tuple[str, ...]]
) -> dict[str, list[str]]:
    """Returns the prefixes of the tensors that are neither the text model's nor of a known part, by what they are."""
    own = prefixes.of_text_model()
    placed = own + tuple(prefix for part in known.values() for prefix in part)
    found: dict[str, None] = {}  # an ordered set
    for name in stored:
        if not name.startswith(placed):
            # The shortest beginning that takes in nothing else.
            for beginning in accumulate(re.findall(r"[^.]*\.|[^.]+", name)):
                if not any(prefix.startswith(beginning) for prefix in placed):
                    found[beginning] = None
                    break
    parts: dict[str, list[str]] = {}
    for prefix in found:
        part = next((part for word, part in _PARTS_BY_WORD.items() if word in prefix), _UNKNOWN_PART)
        parts.setdefault(part, []).append(prefix)
    return parts
