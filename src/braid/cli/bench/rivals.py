"""Other engines' llama-bench and llama-batched-bench programs, run on the same work."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from braid.cli.bench.workloads import Speeds, Workload
from braid.errors import BraidError


class _Failure(BraidError):
    """A peer started, but did not do the work."""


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

    @property
    def is_batched(self) -> bool:
        return any("batched" in Path(word).name for word in self.command)

    def measure(self, model: Path, num_threads: int, work: Workload) -> Speeds:
        flags: tuple[object, ...] = ("-m", model, "-t", num_threads)
        if work.step_tokens > 1:  # as a prompt in small steps, though that needs the logits of only one token in each
            flags += ("-b", work.step_tokens, "-ub", work.step_tokens)
        prefill, decode = (
            (work.num_steps * work.step_tokens, 0) if work.step_tokens > 1 else (work.prefill, work.decode)
        )
        result = self._run(*flags, *self._work_flags(work, prefill, decode))
        try:
            if not self.is_batched:
                start = re.search(r"^\[", result.stdout, re.MULTILINE)
                rows, _ = json.JSONDecoder().raw_decode(result.stdout, start.start() if start else 0)
                return {work: max(float(row["avg_ts"]) for row in rows)}  # the best, if the flags list alternatives
            lines = re.findall(r"^\|(.*)\|$", result.stdout + result.stderr, re.MULTILINE)
            row = dict(zip(map(str.strip, lines[0].split("|")), lines[-1].split("|"), strict=True))
            reading, writing = float(row["S_PP t/s"]), float(row["S_TG t/s"])
            return {Workload(prefill=work.depth): reading, work: writing if decode else reading}
        except (ValueError, LookupError, TypeError):
            last = next(reversed(result.stderr.strip().splitlines()), "no message")
            raise _Failure(
                f"the peer {self.name} gave no result for {work} (status {result.returncode}): {last}"
            ) from None

    def _work_flags(self, work: Workload, prefill: int, decode: int) -> tuple[object, ...]:
        if self.is_batched:
            prompt = prefill or work.num_prompt_tokens
            context = work.num_sequences * -(-(prompt + decode + 1) // 256) * 256
            return "-c", context, "-npp", prompt, "-ntg", decode or 1, "-npl", work.num_sequences
        if work.depth and "-gp " in self._run("--help").stdout:  # ik_llama.cpp has no -d, but times the same as -gp
            return "-r", 1, "-o", "json", "-p", 0, "-n", 0, "-gp", f"{work.depth},{decode}"
        return "-r", 1, "-o", "json", "-p", prefill, "-n", decode, *(("-d", work.depth) if work.depth else ())


@dataclass
class Rivals:
    """A peer that fails at some work sits that work out, and the report says so."""

    peers: list[Peer]
    model: Path
    num_threads: int
    failures: dict[tuple[str, Workload], str] = field(default_factory=dict)

    def measure(self, work: Workload, measured: dict[str, Speeds]) -> None:
        """Where a name has both programs, the batched one takes the long work, which llama-bench would do twice."""
        able = [peer for peer in self.peers if peer.is_batched or work.num_sequences == 1]
        able.sort(key=lambda peer: peer.is_batched == (work.num_sequences > 1 or work.depth > 0))
        for name, peer in {peer.name: peer for peer in able}.items():
            if work not in measured[name] and (name, work) not in self.failures:
                try:
                    measured[name] |= peer.measure(self.model, self.num_threads, work)
                except _Failure as failure:
                    self.failures[name, work] = str(failure)

    def check(self, measured: dict[str, Speeds]) -> None:
        """Ends the benchmark if a peer has failed at all of a round."""
        for (name, _), message in self.failures.items():
            if not measured[name]:
                raise BraidError(message)
