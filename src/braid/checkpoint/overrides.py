"""Applies a user's overrides to a config, so that no other spelling of a key hides them."""

from collections.abc import Mapping
from typing import Any

from braid.checkpoint.config import Config

SHARED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")  # also at the top level
FULL_ATTENTION = "full_attention"  # where layers differ, RoPE's keys have a section for each kind, and this is one

_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_KEYS_OF_ANY_SCALING = ("rope_theta", "partial_rotary_factor")


def apply_overrides(config: Config, overrides: Mapping[str, Any], outranking_keys: Mapping[str, str]) -> Config:
    """Returns the config with the overrides.

    `outranking_keys` has, for some keys, another spelling that would be read first. Dots lead into objects.
    """
    values = dict(config.values)
    for key, outranking in outranking_keys.items():
        if key in overrides:
            values = _without(values, outranking)
    config = Config(values, config.source)
    if any(key in overrides for key in (*_ROPE_SECTIONS, *SHARED_ROPE_KEYS)):
        config = _override_rope(config, Config(overrides, "hf_overrides"))
    return config.overridden({key: value for key, value in overrides.items() if key not in _ROPE_SECTIONS})


def _without(values: Mapping[str, Any], path: str) -> dict[str, Any]:
    key, _, rest = path.partition(".")
    if not rest:
        return {name: value for name, value in values.items() if name != key}
    inner = values.get(key)
    return {**values, key: _without(inner, rest)} if isinstance(inner, Mapping) else dict(values)


def _override_rope(config: Config, overrides: Config) -> Config:
    """Returns the config with all of RoPE's objects in `rope_parameters`, and those of the overrides applied."""
    stored = config.section("rope_parameters")
    changes = _in_one_spelling(overrides.section("rope_parameters"), overrides)
    if any(key in overrides.values and key not in overrides for key in _ROPE_SECTIONS):  # a null ends the scaling
        changes.setdefault("rope_type", "default")
    given_above = [key for key in SHARED_ROPE_KEYS if key in overrides]

    def changed(section: Config, own_changes: Mapping[str, Any], outranked: list[str]) -> dict[str, Any]:
        values = _in_one_spelling(section, config)
        old_type = values.get("rope_type", "default")
        if old_type != "default" and own_changes.get("rope_type", old_type) != old_type:
            values = {key: value for key, value in values.items() if key in _KEYS_OF_ANY_SCALING}
        return {key: value for key, value in values.items() if key not in outranked} | dict(own_changes)

    if FULL_ATTENTION in stored or FULL_ATTENTION in changes:
        for_all = {key: value for key, value in changes.items() if not isinstance(value, Mapping)}
        sections = Config(changes, overrides.source)
        parameters = {}
        for kind in (FULL_ATTENTION, "sliding_attention"):
            # The top-level base is that of full attention alone.
            outranked = [key for key in given_above if key != "rope_theta" or kind == FULL_ATTENTION]
            own_changes = for_all | _with_rope_type(sections.section(kind))
            parameters[kind] = changed(stored.section(kind) if kind in stored else stored, own_changes, outranked)
    else:
        parameters = changed(stored, changes, given_above)
    kept = {key: value for key, value in config.values.items() if key != "rope_scaling"}
    if "original_max_position_embeddings" in changes:  # the one key that is read from the top level first
        kept.pop("original_max_position_embeddings", None)
    return Config(kept | {"rope_parameters": parameters}, config.source)


def _in_one_spelling(section: Config, config: Config) -> dict[str, Any]:
    """Returns a section of RoPE's keys with those of the config's `rope_scaling`, which outrank them."""
    return _with_rope_type(section) | _with_rope_type(config.section("rope_scaling"))


def _with_rope_type(section: Config) -> dict[str, Any]:
    values = dict(section.values)
    older_spelling = values.pop("type", None)
    if older_spelling and "rope_type" not in section:
        values["rope_type"] = older_spelling
    return values
