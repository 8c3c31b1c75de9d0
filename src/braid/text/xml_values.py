"""Gives the untyped values of an XML tool call the types of the tool's JSON schema."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them


def resolve(schema: object, root: object) -> Mapping[str, Any]:
    """Follows references within the root. What is no schema object allows everything."""
    for _ in range(8):
        if not isinstance(schema, Mapping) or not isinstance(reference := schema.get("$ref"), str):
            break
        schema = root
        for key in reference.split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def properties_of(parameters: object) -> Mapping[str, Any]:
    properties = resolve(parameters, parameters).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def types_of(parameters: object, key: str) -> set[str]:
    """Empty if the schema does not say."""
    types: set[str] = set()
    pending, seen = [properties_of(parameters).get(key)], set[int]()
    while pending:
        schema = resolve(pending.pop(), parameters)
        if id(schema) in seen or not schema:
            continue
        seen.add(id(schema))
        lists = {name: value for name, value in schema.items() if isinstance(value, list)}
        types |= {each for each in lists.get("type", [schema.get("type")]) if isinstance(each, str)}
        types |= {_TYPES[type(each)] for each in lists.get("enum", [schema["const"]] if "const" in schema else [])}
        pending += [each for name in ("anyOf", "oneOf", "allOf") for each in lists.get(name, [])]
    return types | {"integer", "number"} if types & {"integer", "number"} else types


def convert(text: str, types: set[str]) -> Any:
    """Text that fits none of the types stays text."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # what Python reads, JSON may not allow
        if not isinstance(value, str) and (not types or _TYPES[type(value)] in types):
            return value
    return text
