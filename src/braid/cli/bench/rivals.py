"""Runs other engines' llama-bench and llama-batched-bench programs on the same work.

The command line and the report call a rival a *peer*.
"""

import json
import os
import re
import shlex
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from braid.cli.bench.workloads import Speeds, Workload
from braid.core.arithmetic import round_up
from braid.errors import BraidError

_CONTEXT_MULTIPLE = 256  # llama.cpp pads each sequence's context to this

_Flags = dict[str, object]


class _NoResultError(BraidError):
    """A rival started, but did not do the work."""


@dataclass(frozen=True)
class Rival:
    """One program of another engine. An engine's two programs have the same name."""

    name: str
    command: list[str]
    environment: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "Rival":
        """Reads `NAME=[VARIABLE=VALUE ...] PROGRAM [FLAGS]`. No shell is involved."""
        name, _, command = text.partition("=")
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise BraidError(f"--peer {name}: {error}") from None
        environment = {}
        while words and (assignment := re.fullmatch(r"(\w+)=(.*)", words[0])):
            environment[assignment[1]] = assignment[2]
            words.pop(0)
        if not name or not words:
            raise BraidError(f"--peer must be NAME=COMMAND, not {text!r}")
        program, *flags = words
        return cls(name, [os.path.expanduser(program), *flags], environment)

    @property
    def is_batched(self) -> bool:
        """Whether the program is a llama-batched-bench."""
        return any("batched" in Path(word).name for word in self.command)

    def measure(self, model: Path, num_threads: int, work: Workload) -> Speeds:
        """Runs the work once, and returns its speed. A batched program also gives the speed of the prefill."""
        flags: _Flags = {"-m": model, "-t": num_threads}
        prefill = work.prefill
        decode = work.decode
        if work.step_tokens > 1:
            # Verifying is run as a prompt in small steps, though that needs the logits of only one token in each.
            flags |= {"-b": work.step_tokens, "-ub": work.step_tokens}
            prefill = work.num_steps * work.step_tokens
            decode = 0
        if self.is_batched:
            flags |= _batched_flags(work, prefill, decode)
        else:
            flags |= self._plain_flags(work, prefill, decode)

        result = self._run([str(word) for flag_and_value in flags.items() for word in flag_and_value])
        try:
            if not self.is_batched:
                return {work: _read_plain_speed(result.stdout)}
            prefill_speed, decode_speed = _read_batched_speeds(result.stdout + result.stderr)
        except (ValueError, LookupError, TypeError):
            last_line = next(reversed(result.stderr.strip().splitlines()), "no message")
            raise _NoResultError(
                f"the peer {self.name} gave no result for {work} (status {result.returncode}): {last_line}"
            ) from None
        return {Workload(prefill=work.depth): prefill_speed, work: decode_speed if decode else prefill_speed}

    def _plain_flags(self, work: Workload, prefill: int, decode: int) -> _Flags:
        """Returns llama-bench's flags for one repetition of the work."""
        flags: _Flags = {"-r": 1, "-o": "json"}
        if not work.depth:
            return flags | {"-p": prefill, "-n": decode}
        if "-gp " in self._run(["--help"]).stdout:  # ik_llama.cpp has no -d, but times the same as -gp
            return flags | {"-p": 0, "-n": 0, "-gp": f"{work.depth},{decode}"}
        return flags | {"-p": prefill, "-n": decode, "-d": work.depth}

    def _run(self, arguments: list[str]) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [*self.command, *arguments],
                env=os.environ | self.environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise BraidError(f"the peer {self.name} cannot run {self.command[0]}: {error.strerror}") from None


def _batched_flags(work: Workload, prefill: int, decode: int) -> _Flags:
    """Returns llama-batched-bench's flags for the work. It always reads a prompt, and always decodes."""
    num_prompt_tokens = prefill or work.num_prompt_tokens
    context_length = work.num_sequences * round_up(num_prompt_tokens + decode + 1, _CONTEXT_MULTIPLE)
    return {"-c": context_length, "-npp": num_prompt_tokens, "-ntg": decode or 1, "-npl": work.num_sequences}


def _read_plain_speed(output: str) -> float:
    """Returns the speed in llama-bench's JSON. If the user's flags list alternatives, it is that of the best."""
    opening = re.search(r"^\[", output, re.MULTILINE)  # some builds print a log around it
    rows, _ = json.JSONDecoder().raw_decode(output, opening.start() if opening else 0)
    return max(float(row["avg_ts"]) for row in rows)


def _read_batched_speeds(output: str) -> tuple[float, float]:
    """Returns the speeds of prefill and of decoding in the last row of llama-batched-bench's table."""
    rows = re.findall(r"^\|(.*)\|$", output, re.MULTILINE)
    titles = [title.strip() for title in rows[0].split("|")]
    cells = dict(zip(titles, rows[-1].split("|"), strict=True))
    return float(cells["S_PP t/s"]), float(cells["S_TG t/s"])


class Rivals:
    """Measures all rivals, round by round. One that fails at some work sits that work out, and the report says so."""

    def __init__(self, programs: list[Rival], model: Path, num_threads: int) -> None:
        self._programs = programs
        self._model = model
        self._num_threads = num_threads
        self._this_round: dict[str, Speeds] = defaultdict(dict)  # by name
        self._speeds: dict[tuple[str, Workload], list[float]] = defaultdict(list)  # one for each round
        self.names = list(dict.fromkeys(program.name for program in programs))
        self.failures: dict[tuple[str, Workload], str] = {}  # messages, by name and work

    def measure(self, work: Workload) -> None:
        """Records each rival's speed at this work, which it may have given already along with other work."""
        for name, program in self._programs_for(work).items():
            measured = self._this_round[name]
            if work not in measured and (name, work) not in self.failures:
                try:
                    measured |= program.measure(self._model, self._num_threads, work)
                except _NoResultError as error:
                    self.failures[name, work] = str(error)
            if work in measured:
                self._speeds[name, work].append(measured[work])

    def end_round(self) -> None:
        """Ends a round, and with it the benchmark if a rival has failed at all of it."""
        for (name, _), message in self.failures.items():
            if not self._this_round[name]:
                raise BraidError(message)
        self._this_round.clear()

    def speeds_at(self, work: Workload) -> dict[str, list[float]]:
        """Returns each round's speed at this work, by name, for the rivals that did it in every round."""
        speeds = {}
        for name in self.names:
            if (name, work) in self._speeds and (name, work) not in self.failures:
                speeds[name] = self._speeds[name, work]
        return speeds

    def _programs_for(self, work: Workload) -> dict[str, Rival]:
        """Returns the program that does this work, for each name that has one.

        Only a batched program can run several sequences. It is also preferred at depth, where it gives the prefill's
        speed in the same run.
        """
        able = [program for program in self._programs if program.is_batched or work.num_sequences == 1]
        prefers_batched = work.num_sequences > 1 or work.depth > 0
        others = [program for program in able if program.is_batched != prefers_batched]
        preferred = [program for program in able if program.is_batched == prefers_batched]
        return {program.name: program for program in others + preferred}  # the last of a name wins
