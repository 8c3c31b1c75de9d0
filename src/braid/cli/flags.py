"""Flags that several commands have."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from braid.config.options import Options
from braid.config.sampling_params import SamplingParams

_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "repetition_penalty": float}


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None


def add_sampling_flags(parser: argparse.ArgumentParser, default_length: str) -> None:
    parser.add_argument("--max-tokens", type=int, metavar="N", help=f"of each answer; by default {default_length}")
    for name, kind in _SAMPLING.items():
        parser.add_argument("--" + name.replace("_", "-"), type=kind, metavar="X", help="by default the checkpoint's")


def sampling_options(parsed: argparse.Namespace) -> dict[str, Any]:
    """Those that were given. They are checked here, since a bad flag should not wait for the model."""
    given = {name: value for name in (*_SAMPLING, "max_tokens") if (value := getattr(parsed, name)) is not None}
    SamplingParams(**given)
    return given


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine")
    for option in fields(Options):
        flag, kind, meaning = "--" + option.name.replace("_", "-"), option.metadata["kind"], option.metadata["help"]
        if option.default is not None:
            meaning += f" (default: {option.default})"
        if kind is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
        else:
            metavar = {int: "N", float: "X", str: "TEXT", Mapping: "JSON"}[kind]
            group.add_argument(flag, type=json_value if kind is Mapping else kind, metavar=metavar, help=meaning)


def engine_options(parsed: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    return {option.name: value for option in fields(Options) if (value := getattr(parsed, option.name)) is not None}
