"""Turns a JSON schema into one that llguidance can enforce, and a string's schema into regular expressions."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import regex

from braid.errors import BraidError
from braid.text.schemas import Schema, values_of

logger = logging.getLogger(__name__)

MAX_SCHEMA_DEPTH = 64  # of objects and arrays in its JSON
MAX_SCHEMA_CHARACTERS = 2**19

_HOLDS_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_HOLDS_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "contentSchema", "$comment"}
_ROOT = "root"  # its name among the definitions of a part that stands alone

_DATE = r"[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_LEAP_DAY = r"[0-9]{2}(?:0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[-+]{_CLOCK})"
_HOURS = r"T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_LABEL = r"[a-zA-Z0-9](?:[-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?"
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUPS = rf"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,2}})?"

# The formats that llguidance knows in JSON, each with an expression for bare text that has its usual spellings.
_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"(?:{_DATE}|{_LEAP_DAY})T{_TIME}",
    "duration": rf"P(?:[0-9]+W|{_HOURS}|(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)(?:{_HOURS})?)",
    "email": rf"[-+_'a-zA-Z0-9]+(?:\.[-+_'a-zA-Z0-9]+)*@{_LABEL}(?:\.{_LABEL})*",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": rf"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS}",
    "uuid": rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][-+.a-zA-Z0-9]*:(?:[-._~:/?#@!$&'()*+,;=a-zA-Z0-9]|%{_HEX}{{2}})*",
}

_PATTERN_PIECE = regex.compile(r"\\.|\[(?:[^\]\\]|\\.)*+\]?|\(\?<?[=!]|.", regex.DOTALL)
_LOOKAROUNDS = {"(?=", "(?!", "(?<=", "(?<!"}
_WORD_BOUNDARIES = {r"\b", r"\B"}
_BACK_REFERENCE = regex.compile(r"\\[1-9k]")
_RESPELT = {"[^]": r"[\s\S]", r"\A": "^", r"\Z": "$"}  # from JavaScript's and Python's syntax
_SYNTAX_CHECK_FUEL = 1000  # so little that the check does not go on to build a lexer
_ANYTHING = "(?s:.*)"


def enforceable(schema: object) -> dict[str, Any]:
    """Returns a schema, which may be given as text, without the everyday keywords that no grammar can follow.

    What that leaves unchecked is logged.
    """
    if isinstance(schema, str):
        schema = json.loads(schema)
    _check_depth(schema)
    if not isinstance(schema, Mapping):
        raise BraidError("it is not an object")
    if len(json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise BraidError(f"it has more than {MAX_SCHEMA_CHARACTERS:,} characters")
    unchecked: set[str] = set()
    result = _loosened_object(schema, unchecked)
    if unchecked:
        logger.warning("a schema is enforced except for its %s", ", ".join(sorted(unchecked)))
    return result


def standalone(part: Schema, root: Schema) -> Schema:
    """Returns a part of a schema as a schema of its own, in which references still lead where they did."""
    if '"$ref"' not in json.dumps(part):
        return part
    inner = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return {**_redirected(part), "$defs": {_ROOT: _redirected(inner)}}


def text_expressions(schema: Schema) -> list[str]:
    """Returns the regular expressions that a string must all match as a whole to fit an enforceable schema."""
    longest = int(schema["maxLength"]) if "maxLength" in schema else ""
    expressions = [f"(?s:.{{{int(schema.get('minLength', 0))},{longest}}})"]
    if "pattern" in schema:
        pieces = _PATTERN_PIECE.findall(schema["pattern"])
        before = "" if "^" in pieces else _ANYTHING
        after = "" if "$" in pieces else _ANYTHING
        body = "".join(piece for piece in pieces if piece not in ("^", "$"))
        expressions.append(f"{before}(?:{body}){after}")
    if "format" in schema:
        expressions.append(_FORMATS[schema["format"]])
    return expressions


def _check_depth(schema: object) -> None:
    """Refuses a schema that is nested too deep. It goes level by level, so that it needs no recursion itself."""
    level = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        next_level: list[object] = []
        for value in level:
            if isinstance(value, Mapping):
                next_level += value.values()
            elif isinstance(value, list):
                next_level += value
        level = next_level
    if any(isinstance(value, Mapping | list) for value in level):
        raise BraidError(f"it is nested more than {MAX_SCHEMA_DEPTH} deep")


def _loosened(value: object, unchecked: set[str]) -> object:
    """Returns a schema, or a list of them, as `enforceable` does."""
    if isinstance(value, list):
        return [_loosened(item, unchecked) for item in value]
    if not isinstance(value, Mapping):
        return value
    if value.get("not") in ({}, True):  # zod's way to say that nothing fits
        return False
    return _loosened_object(value, unchecked)


def _loosened_object(schema: Schema, unchecked: set[str]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _HOLDS_SCHEMAS:
            result[keyword] = _loosened(value, unchecked)
        elif keyword in _HOLDS_NAMED_SCHEMAS and isinstance(value, Mapping):
            result[keyword] = {name: _loosened(item, unchecked) for name, item in value.items()}
        elif keyword not in _ANNOTATIONS:
            result[keyword] = value
    if result.pop("uniqueItems", False):
        unchecked.add("uniqueItems")
    if isinstance(result.get("format"), str) and result["format"] not in _FORMATS:  # by the standard, a mere note
        del result["format"]
    if isinstance(result.get("pattern"), str):
        result["pattern"] = _regular_pattern(result["pattern"], unchecked)
    if isinstance(patterned := result.get("patternProperties"), Mapping):
        result["patternProperties"] = {_regular_pattern(key, unchecked): item for key, item in patterned.items()}
    if "propertyNames" in result:
        _apply_names(result, result.pop("propertyNames"), unchecked)
    return result


def _apply_names(schema: dict[str, Any], names: object, unchecked: set[str]) -> None:
    """Restates what a map's `propertyNames` ask with keywords that llguidance has, as far as that can be done."""
    if not isinstance(names, Mapping):
        names = {"const": names}
    keywords = names.keys() - _ANNOTATIONS - {"type"}
    if not keywords:
        return
    values = schema.get("additionalProperties", True)
    keys = values_of(names)
    is_map = not schema.get("properties") and not schema.get("patternProperties")
    if is_map and keys and all(isinstance(key, str) for key in keys):
        schema.update(properties=dict.fromkeys(keys, values), additionalProperties=False)
    elif is_map and keywords == {"pattern"} and isinstance(names["pattern"], str):
        pattern = _regular_pattern(names["pattern"], unchecked)
        schema.update(patternProperties={pattern: values}, additionalProperties=False)
    else:
        unchecked.add("propertyNames")


def _regular_pattern(pattern: str, unchecked: set[str]) -> str:
    """Returns a pattern without its assertions, which matches all that it did. With a back-reference, none is left."""
    kept = []
    depth = 0  # of the groups that are open, from the outermost look-around on
    for piece in _PATTERN_PIECE.findall(pattern):
        if _BACK_REFERENCE.fullmatch(piece):
            unchecked.add("patterns with back-references")
            return ""
        if piece in _LOOKAROUNDS or (depth and piece == "("):
            depth += 1
        elif depth and piece == ")":
            depth -= 1
        elif not depth and piece not in _WORD_BOUNDARIES:
            kept.append(piece)
    regular = "".join(kept)
    if regular != pattern:
        unchecked.add("look-arounds and word boundaries")
    regular = "".join(_RESPELT.get(piece, piece) for piece in kept)
    if _has_foreign_syntax(regular):
        unchecked.add("patterns in a syntax that llguidance lacks")
        return ""
    return regular


def _has_foreign_syntax(pattern: str) -> bool:
    """Returns whether llguidance cannot read a pattern that Python can. One that neither reads is an error."""
    from llguidance import LLMatcher, LLParserLimits

    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    limits = LLParserLimits(initial_lexer_fuel=_SYNTAX_CHECK_FUEL)
    if "regex parse error" not in LLMatcher.validate_grammar(grammar, limits=limits):
        return False
    try:
        re.compile(pattern)
    except re.error:
        return False
    return True


def _redirected(value: Any) -> Any:
    """Returns a copy of JSON in which references to the root lead to its place among the definitions."""
    if isinstance(value, list):
        return [_redirected(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    result = {key: _redirected(item) for key, item in value.items()}
    reference = result.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        result["$ref"] = f"#/$defs/{_ROOT}{reference[1:]}"
    return result
