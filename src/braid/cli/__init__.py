"""The `braid` command."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from braid.cli import bench, bench_serve, chat, inspect, serve
from braid.errors import BraidError, EngineError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="braid", description="Runs language models from the files you already have.")
    parser.add_argument("--version", action="version", version=f"braid {version('braid-llm')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("chat", chat), ("serve", serve), ("bench", bench), ("inspect", inspect)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.add_argument("model", help="a folder, a file, or a Hub id such as repo or repo:Q4_K_M")
        command.add_argument("-v", "--verbose", action="store_true", help="say what is loaded, and how")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:2] == ["bench", "serve"]:  # in the place of a model
        parser = argparse.ArgumentParser(prog="braid bench serve", description=bench_serve.__doc__, allow_abbrev=False)
        bench_serve.add_arguments(parser)
        parser.set_defaults(run=bench_serve.run, verbose=False)
        arguments = arguments[2:]
    parsed = parser.parse_args(arguments)
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("braid").setLevel(logging.INFO if parsed.verbose else logging.WARNING)
    try:
        parsed.run(parsed)
    except (BraidError, EngineError) as error:
        print(f"braid: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has what it wanted; keep Python from failing again as it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
