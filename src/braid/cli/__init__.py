"""The `braid` command."""

import logging
import os
import sys
from collections.abc import Sequence

from braid.core.terminal import printable
from braid.errors import BraidError, EngineError

# The statuses that a shell gives a program that these signals have ended.
_SIGINT_STATUS = 130
_SIGPIPE_STATUS = 141


class _PrintableFormatter(logging.Formatter):
    """Formats log records without the escape codes that they may quote."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. An expected error is printed as one line."""
    try:
        from braid.cli.commands import parse  # takes a moment, in which Ctrl-C may come

        parsed = parse(sys.argv[1:] if arguments is None else arguments)
        handler = logging.StreamHandler()
        handler.setFormatter(_PrintableFormatter("%(name)s: %(message)s"))
        logging.basicConfig(handlers=[handler])
        logging.getLogger("huggingface_hub").propagate = False  # it prints its own
        logging.getLogger("braid").setLevel(logging.INFO if parsed.verbose else logging.WARNING)
        return int(parsed.run(parsed) or 0)
    except (BraidError, EngineError) as error:
        print(printable(f"braid: error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _SIGINT_STATUS
    except BrokenPipeError:  # the reader has what it wanted; keep Python from failing again as it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGPIPE_STATUS
