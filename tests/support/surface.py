"""Describes Braid's public surface as plain data.

`released/surface.json` is this description of the latest release. After a release, rewrite it with
`python tests/support/surface.py > tests/released/surface.json`.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
from unittest.mock import patch

from braid import conformance
from braid.cli.commands import parse
from braid.config.options import Options
from braid.server.app import Settings, create_app
from braid.text import Tokenizer

PUBLIC_MODULES = ("braid", "braid.plugins", "braid.conformance")
# Of the other classes in braid.plugins, which Braid makes and plug-ins read, only the fields are promised.
PLUGIN_BASES = ("ReferenceBackend", "ReferenceOps")
PROTOCOL_METHODS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__len__")
REQUIRED = "required"


def describe_function(function):
    parameters = [
        {
            "name": parameter.name,
            "kind": parameter.kind.name,
            "default": REQUIRED if parameter.default is parameter.empty else repr(parameter.default),
        }
        for parameter in inspect.signature(function).parameters.values()
    ]
    return {"is_async": inspect.iscoroutinefunction(function), "parameters": parameters}


def describe_class(kind):
    """Returns the class's methods and other attributes by name. An attribute has no description beyond its name."""
    members = {}
    for name, member in inspect.getmembers(kind):
        if name.startswith("_") and name not in PROTOCOL_METHODS:
            continue
        members[name] = describe_function(member) if inspect.isfunction(member) else None
    if dataclasses.is_dataclass(kind):
        members |= dict.fromkeys(field.name for field in dataclasses.fields(kind))
    return members


def describe_python():
    """Returns every public name, with the members of classes, by its dotted path."""
    names = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            member = getattr(module, name)
            path = f"{module.__name__}.{name}"
            names[path] = describe_function(member) if inspect.isfunction(member) else None
            if module.__name__ == "braid.plugins" and name not in PLUGIN_BASES:
                fields = getattr(member, "__dataclass_fields__", None) or getattr(member, "_fields", ())
                names |= {f"{path}.{field}": None for field in fields}
            elif inspect.isclass(member):
                names |= {f"{path}.{key}": value for key, value in describe_class(member).items()}
    tokenizer = describe_class(Tokenizer)
    del tokenizer["__init__"]  # users get one from `get_tokenizer`, and never make one
    return names | {f"LLM.get_tokenizer().{key}": value for key, value in tokenizer.items()}


def command_parsers():
    """Returns the argument parser of each command."""
    with patch.object(argparse.ArgumentParser, "parse_args", lambda parser, _: parser):
        top = parse([])
        bench_serve = parse(["bench", "serve"])
    (commands,) = (action for action in top._actions if isinstance(action, argparse._SubParsersAction))
    by_name = {f"braid {name}": parser for name, parser in commands.choices.items()}
    return {"braid": top, "braid bench serve": bench_serve, **by_name}


def describe_flags():
    flags = {}
    for command, parser in command_parsers().items():
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                continue
            for spelling in action.option_strings or [action.dest.upper()]:
                flags[f"{command} {spelling}"] = {
                    "nargs": action.nargs,
                    "default": repr(action.default),
                    "is_required": action.required,
                    "choices": None if action.choices is None else sorted(action.choices),
                }
    return flags


def describe_routes():
    """Returns the fields of each route's body, and which of them are required."""
    document = create_app(Settings(max_body_bytes=1, max_requests=1)).openapi()
    routes = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            if "$ref" in body:
                body = document["components"]["schemas"][body["$ref"].rpartition("/")[2]]
            routes[f"{method.upper()} {path}"] = {
                "fields": sorted(body.get("properties", {})),
                "required": sorted(body.get("required", [])),
            }
    return routes


def describe():
    return {
        "python": describe_python(),
        "options": {option.name: repr(option.default) for option in dataclasses.fields(Options)},
        "conformance_cases": dict.fromkeys(conformance.CASES),
        "flags": describe_flags(),
        "routes": describe_routes(),
    }


def as_json(surface):
    """Writes one entry a line, so that a change to the file is easy to review."""
    sections = []
    for section, entries in surface.items():
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        sections.append(f" {json.dumps(section)}: {{\n{lines}\n }}")
    return "{\n" + ",\n".join(sections) + "\n}"


if __name__ == "__main__":
    print(as_json(describe()))
