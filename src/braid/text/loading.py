"""Finds a tokenizer and its chat templates in a folder or a GGUF file."""

import os
from collections.abc import Mapping
from pathlib import Path

import tokenizers

from braid.checkpoint import Config
from braid.checkpoint.config import read_config
from braid.checkpoint.files import read_text
from braid.checkpoint.gguf.reader import read_metadata
from braid.errors import BraidError
from braid.text.gguf_vocabulary import build_tokenizer
from braid.text.tokenizer import Tokenizer


def load_tokenizer(path: Path, metadata: Config | None = None, chat_template: str | None = None) -> Tokenizer | None:
    """None if the checkpoint has none. `metadata` saves reading a GGUF header again."""
    if path.is_dir():
        if not os.path.lexists(path / "tokenizer.json"):
            return None
        settings = read_config(path / "tokenizer_config.json", optional=True)
        settings = settings.with_defaults(**read_config(path / "special_tokens_map.json", optional=True).values)
        inner, named, templates = (
            _read_json(path / "tokenizer.json"),
            _named_tokens(settings),
            _templates(path, settings),
        )
    else:
        metadata = metadata or read_metadata(path)
        if metadata.text("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
            return None
        inner, named = build_tokenizer(metadata)
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        templates = {name: metadata.text(key) for name, key in keys.items() if key in metadata}
    if chat_template is not None:
        if "{" not in chat_template or os.path.isfile(chat_template):
            chat_template = read_text(Path(chat_template))
        templates = {"default": chat_template}
    return Tokenizer(inner, named, templates)


def _read_json(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise BraidError(f"{path} is not a tokenizer: {error}") from None


def _named_tokens(settings: Config) -> dict[str, str]:
    spelled = {
        key: value.get("content") if isinstance(value, Mapping) else value
        for key, value in settings.values.items()
        if key.endswith("_token")
    }
    return {key: value for key, value in spelled.items() if isinstance(value, str)}


def _templates(folder: Path, settings: Config) -> dict[str, str]:
    if os.path.lexists(folder / "chat_template.jinja"):
        return {"default": read_text(folder / "chat_template.jinja")}
    if "chat_template" not in settings:
        settings = read_config(folder / "chat_template.json", optional=True)
    if isinstance(settings.values.get("chat_template"), list):
        entries = (Config(entry, settings.source) for entry in settings.items("chat_template", dict))
        return {entry.text("name"): entry.text("template") for entry in entries}
    return {"default": settings.text("chat_template")} if "chat_template" in settings else {}
