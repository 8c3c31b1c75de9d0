"""Gives the untyped values of an XML tool call the types of the tool's JSON schema."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_MAX_REFERENCES = 8  # that are followed in a row, since they may form a cycle
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_NUMBER_TYPES = {"integer", "number"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them


def resolve(schema: object, root: object) -> Mapping[str, Any]:
    """Returns a schema with its references into the root followed. What is no schema object allows everything."""
    for _ in range(_MAX_REFERENCES):
        reference = schema.get("$ref") if isinstance(schema, Mapping) else None
        if not isinstance(reference, str):
            break
        schema = root
        for key in reference.split("/")[1:]:  # after the "#"
            schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def properties_of(parameters: object) -> Mapping[str, Any]:
    """Returns the schemas of a tool's parameters, by name."""
    properties = resolve(parameters, parameters).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def types_of(parameters: object, key: str) -> set[str]:
    """Returns the JSON types that one of a tool's parameters may have. The set is empty if the schema does not say."""
    types: set[str] = set()
    seen_ids: set[int] = set()
    pending = [properties_of(parameters).get(key)]
    while pending:
        schema = resolve(pending.pop(), parameters)
        if not schema or id(schema) in seen_ids:
            continue
        seen_ids.add(id(schema))
        types |= _own_types(schema)
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(keyword), list):
                pending += schema[keyword]
    if types & _NUMBER_TYPES:
        types |= _NUMBER_TYPES
    return types


def _own_types(schema: Mapping[str, Any]) -> set[str]:
    """Returns the types that a schema names or shows by its values, apart from those of its alternatives."""
    names = schema.get("type")
    if not isinstance(names, list):
        names = [names]
    types = {name for name in names if isinstance(name, str)}
    if isinstance(schema.get("enum"), list):
        types |= {_TYPE_NAMES[type(value)] for value in schema["enum"]}
    elif "const" in schema:
        types.add(_TYPE_NAMES[type(schema["const"])])
    return types


def convert(text: str, types: set[str]) -> Any:
    """Returns the value that the text spells, if it has one of the types. Text that fits none of them stays text."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        # Python reads NaN and lone surrogates, which JSON does not allow. Writing the value raises on them.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        if not isinstance(value, str) and (not types or _TYPE_NAMES[type(value)] in types):
            return value
    return text
