"""The benchmark's kinds of work, timed as a user would see them: from the prompt's checks to the reply's text."""

import random
import time
from dataclasses import dataclass

from braid.config.sampling_params import SamplingParams
from braid.core.arithmetic import ceil_div
from braid.engine import Engine
from braid.engine.chunk import Chunk
from braid.engine.drafting.drafter import Drafter
from braid.errors import BraidError
from braid.frontend.blocking import BlockingDriver
from braid.frontend.frontend import Frontend
from braid.frontend.prompts import Prompt

_LEAD_TOKENS = 8  # of the prompt before a decode at no depth
_MIN_SECONDS = 1e-9  # a difference of two timings can come out negative

Job = tuple[Prompt, SamplingParams]


@dataclass(frozen=True)
class Workload:
    """Either a prompt of `prefill` tokens to read, or `decode` tokens to write after a context of `depth`."""

    prefill: int = 0
    decode: int = 0
    depth: int = 0
    num_sequences: int = 1
    step_tokens: int = 1  # those after the first are drafts

    def __str__(self) -> str:
        if self.prefill:
            return f"prefill {self.prefill}"
        if self.step_tokens > 1:
            return f"verify {self.step_tokens}"
        name = f"decode {self.decode}"
        if self.depth:
            name += f" at depth {self.depth}"
        if self.num_sequences > 1:
            name += f", {self.num_sequences} sequences"
        return name

    @property
    def num_prompt_tokens(self) -> int:
        return self.prefill or self.depth or _LEAD_TOKENS

    @property
    def num_steps(self) -> int:
        """The number of steps of decoding that are timed."""
        return ceil_div(self.decode, self.step_tokens)

    @property
    def max_tokens(self) -> int:
        """The length of a reply: a token from the prompt, one from each timed step, and room for the last's drafts."""
        return self.num_steps + self.step_tokens

    @property
    def length(self) -> int:
        """The context that the work needs."""
        return self.num_prompt_tokens + self.max_tokens

    def jobs(self, vocab_size: int, rng: random.Random) -> list[Job]:
        """Returns each sequence's prompt and parameters. Both are random, so sequences choose different experts."""
        jobs: list[Job] = []
        for _ in range(self.num_sequences):
            prompt = {"prompt_token_ids": rng.choices(range(vocab_size), k=self.num_prompt_tokens)}
            params = SamplingParams(max_tokens=self.max_tokens, ignore_eos=True, seed=rng.getrandbits(32))
            jobs.append((prompt, params))
        return jobs

    def measure(self, frontend: Frontend[BlockingDriver], rng: random.Random) -> "Speeds":
        """Runs the work once, and returns its speed. A lone sequence also gives the speed of its prefill."""
        jobs = self.jobs(frontend.reader.vocab_size, rng)
        if self.num_sequences > 1:
            return self._measure_together(frontend, jobs)
        return self._measure_alone(frontend, jobs[0])

    def _measure_together(self, frontend: Frontend[BlockingDriver], jobs: list[Job]) -> "Speeds":
        one_token = SamplingParams(max_tokens=1)
        prompt_seconds = _seconds(frontend, [(prompt, one_token) for prompt, _ in jobs])
        decode_seconds = _seconds(frontend, jobs) - prompt_seconds
        return {self: self.num_sequences * self.decode / max(decode_seconds, _MIN_SECONDS)}

    def _measure_alone(self, frontend: Frontend[BlockingDriver], job: Job) -> "Speeds":
        prompt, params = job
        began = time.perf_counter()
        stream = frontend.driver.stream(frontend.reader.request(prompt, params))
        step_ends = [time.perf_counter() for _ in stream]
        prefill = Workload(prefill=self.prefill or self.depth)
        speeds = {prefill: self.num_prompt_tokens / (step_ends[0] - began)}
        if self.decode:
            step_ends = step_ends[: self.num_steps + 1]  # later steps have no room for all their drafts
            num_tokens = self.decode if self.step_tokens == 1 else self.step_tokens * (len(step_ends) - 1)
            speeds[self] = num_tokens / (step_ends[-1] - step_ends[0])
        return speeds


Speeds = dict[Workload, float]  # in tokens a second


def _seconds(frontend: Frontend[BlockingDriver], jobs: list[Job]) -> float:
    began = time.perf_counter()
    frontend.driver.generate([frontend.reader.request(prompt, params) for prompt, params in jobs])
    return time.perf_counter() - began


@dataclass
class _RandomDrafter(Drafter):
    """Drafts random tokens, which cost nothing to make and are almost never right."""

    num_drafts: int
    vocab_size: int
    rng: random.Random

    def propose(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            chunk.drafts = self.rng.choices(range(self.vocab_size), k=min(self.num_drafts, chunk.max_drafts))


def draft_at_random(frontend: Frontend[BlockingDriver], num_drafts: int, rng: random.Random) -> None:
    """Makes each later step check this many random drafts."""
    with frontend.driver.between_steps() as tracker:
        if not isinstance(tracker.engine, Engine):
            raise BraidError("--verify measures one rank only")
        tracker.engine.drafter = _RandomDrafter(num_drafts, frontend.reader.vocab_size, rng)
