"""Other engines' llama-bench programs, run on the same work."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from braid.errors import BraidError


@dataclass(frozen=True)
class Peer:
    name: str
    command: list[str]
    environment: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "Peer":
        """From NAME=[VARIABLE=VALUE ...] PROGRAM [FLAGS]. No shell is involved."""
        name, _, command = text.partition("=")
        try:
            words, environment = shlex.split(command), {}
        except ValueError as error:
            raise BraidError(f"--peer {name}: {error}") from None
        while words and (match := re.fullmatch(r"(\w+)=(.*)", words[0])):
            environment[match[1]] = match[2]
            words.pop(0)
        if not name or not words:
            raise BraidError(f"--peer must be NAME=COMMAND, not {text!r}")
        return cls(name, [os.path.expanduser(words[0]), *words[1:]], environment)

    def _run(self, *flags: object) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [*self.command, *map(str, flags)],
                env=os.environ | self.environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise BraidError(f"the peer {self.name} cannot run {self.command[0]}: {error.strerror}") from None

    def speed(self, model: Path, num_threads: int, prefill: int, decode: int, depth: int) -> float:
        """Tokens a second."""
        work: tuple[object, ...] = ("-p", prefill, "-n", decode)
        if depth:  # ik_llama.cpp has no -d, but times the same thing as -gp
            work = (
                ("-p", 0, "-n", 0, "-gp", f"{depth},{decode}")
                if "-gp " in self._run("--help").stdout
                else (*work, "-d", depth)
            )
        result = self._run("-m", model, "-t", num_threads, "-r", 1, "-o", "json", *work)
        try:
            start = re.search(r"^\[", result.stdout, re.MULTILINE)
            rows, _ = json.JSONDecoder().raw_decode(result.stdout, start.start() if start else 0)
            return max(float(row["avg_ts"]) for row in rows)  # the best, if the peer's flags list alternatives
        except (ValueError, KeyError, TypeError):
            last = next(reversed(result.stderr.strip().splitlines()), "no message")
            raise BraidError(f"the peer {self.name} gave no result (status {result.returncode}): {last}") from None
