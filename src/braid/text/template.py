"""Runs chat templates in a sandbox, with the helpers that transformers gives them."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from braid.errors import BraidError


class _GenerationTag(ext.Extension):
    """Accepts the tag `{% generation %}`, which marks replies for training and means nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own `tojson` filter, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    return environment.from_string(source, helpers)


def render(source: str, variables: dict[str, Any]) -> str:
    """Returns what the template writes, given these variables."""
    try:
        return _compile(source).render(variables)
    except Exception as error:  # a template is a program, and can fail in any way
        raise BraidError(f"the chat template failed: {error}") from None


def probe(source: str, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
    """Returns the prompt for a small conversation that tries the template out, or "" if it is refused."""
    usual = {"bos_token": "", "eos_token": "", "tools": None, "add_generation_prompt": True}
    try:
        return render(source, usual | variables | {"messages": messages})
    except BraidError:
        return ""
