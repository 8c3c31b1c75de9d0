"""The benchmark's kinds of work, timed through the public interface with sampling and text included."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from braid.config.sampling_params import SamplingParams
from braid.engine import Engine
from braid.engine.chunk import Chunk
from braid.engine.drafting.drafter import Drafter
from braid.errors import BraidError
from braid.frontend.llm import LLM

_LEAD_TOKENS = 8  # of the prompt before a decode at no depth


@dataclass(frozen=True)
class Workload:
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
        depth = f" at depth {self.depth}" if self.depth else ""
        return f"decode {self.decode}{depth}" + (f", {self.num_sequences} sequences" if self.num_sequences > 1 else "")

    @property
    def num_prompt_tokens(self) -> int:
        return self.prefill or self.depth or _LEAD_TOKENS

    @property
    def num_steps(self) -> int:
        return -(-self.decode // self.step_tokens)

    @property
    def length(self) -> int:
        return self.num_prompt_tokens + self.num_steps + self.step_tokens

    def requests(self, vocab_size: int, rng: random.Random) -> list[tuple[dict[str, list[int]], SamplingParams]]:
        """Prompts are random and replies are sampled, so sequences choose different experts."""
        return [
            (
                {"prompt_token_ids": rng.choices(range(vocab_size), k=self.num_prompt_tokens)},
                SamplingParams(max_tokens=self.num_steps + self.step_tokens, ignore_eos=True, seed=rng.getrandbits(32)),
            )
            for _ in range(self.num_sequences)
        ]

    def measure(self, llm: LLM, vocab_size: int, rng: random.Random) -> "Speeds":
        prompts, params = zip(*self.requests(vocab_size, rng), strict=True)
        if self.num_sequences > 1:
            lead = _seconds(llm, prompts, SamplingParams(max_tokens=1))
            return {self: self.num_sequences * self.decode / max(_seconds(llm, prompts, params) - lead, 1e-9)}
        times = [time.perf_counter(), *(time.perf_counter() for _ in llm.stream(prompts[0], params[0]))]
        speeds = {Workload(prefill=self.prefill or self.depth): self.num_prompt_tokens / (times[1] - times[0])}
        if self.decode:
            steps = times[1 : self.num_steps + 2]  # the last ones have no room for drafts
            num_tokens = self.decode if self.step_tokens == 1 else self.step_tokens * (len(steps) - 1)
            speeds[self] = num_tokens / (steps[-1] - steps[0])
        return speeds


Speeds = dict[Workload, float]  # tokens a second. A decode at depth also measures the prefill before it.


def _seconds(
    llm: LLM, prompts: Sequence[dict[str, list[int]]], params: SamplingParams | Sequence[SamplingParams]
) -> float:
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start


@dataclass
class _RandomDrafter(Drafter):
    count: int
    vocab_size: int
    rng: random.Random

    def propose(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            chunk.drafts = self.rng.choices(range(self.vocab_size), k=min(self.count, chunk.max_drafts))


def draft_at_random(llm: LLM, count: int, vocab_size: int, rng: random.Random) -> None:
    """From now on each step checks this many drafts, which cost nothing to make."""
    with llm._dispatcher.ledger() as ledger:
        if not isinstance(ledger.engine, Engine):
            raise BraidError("--verify measures one rank only")
        ledger.engine.drafter = _RandomDrafter(count, vocab_size, rng)
