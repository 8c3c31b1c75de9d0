"""Reads the command line."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version

from braid.cli import chat, generate, inspect, perplexity, serve
from braid.cli.bench import run as bench
from braid.cli.bench import serve as bench_serve


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Its `run` takes it, and may return an exit status."""
    if list(arguments[:2]) == ["bench", "serve"]:  # in the place of a model
        parser = argparse.ArgumentParser(prog="braid bench serve", description=bench_serve.__doc__, allow_abbrev=False)
        bench_serve.add_arguments(parser)
        parser.set_defaults(run=bench_serve.run, verbose=False)
        return parser.parse_args(arguments[2:])
    parser = argparse.ArgumentParser(prog="braid", description="Runs language models from the files you already have.")
    parser.add_argument("--version", action="version", version=f"braid {version('braid-llm')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = {
        "chat": chat,
        "serve": serve,
        "generate": generate,
        "perplexity": perplexity,
        "bench": bench,
        "inspect": inspect,
    }
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.add_argument("model", help="a folder, a file, or a Hub id such as repo or repo:Q4_K_M")
        command.add_argument("-v", "--verbose", action="store_true", help="say what is loaded, and how")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser.parse_args(arguments)
