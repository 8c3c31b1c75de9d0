"""The benchmark's kinds of work, timed through the public interface with sampling and text included."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from braid.llm import LLM
from braid.sampling_params import SamplingParams

_LEAD_TOKENS = 8  # of the prompt before a decode at no depth


@dataclass(frozen=True)
class Workload:
    prefill: int = 0
    decode: int = 0
    depth: int = 0
    num_sequences: int = 1

    def __str__(self) -> str:
        if self.prefill:
            return f"prefill {self.prefill}"
        depth = f" at depth {self.depth}" if self.depth else ""
        return f"decode {self.decode}{depth}" + (f", {self.num_sequences} sequences" if self.num_sequences > 1 else "")

    @property
    def num_prompt_tokens(self) -> int:
        return self.prefill or self.depth or _LEAD_TOKENS

    @property
    def length(self) -> int:
        return self.num_prompt_tokens + self.decode + 1

    def requests(self, vocab_size: int, rng: random.Random) -> list[tuple[dict[str, list[int]], SamplingParams]]:
        """Prompts are random and replies are sampled, so sequences choose different experts."""
        return [
            (
                {"prompt_token_ids": rng.choices(range(vocab_size), k=self.num_prompt_tokens)},
                SamplingParams(max_tokens=self.decode + 1, ignore_eos=True, seed=rng.getrandbits(32)),
            )
            for _ in range(self.num_sequences)
        ]

    def speed(self, llm: LLM, vocab_size: int, rng: random.Random) -> float:
        """Tokens a second."""
        prompts, params = zip(*self.requests(vocab_size, rng), strict=True)
        if self.num_sequences > 1:
            lead = _seconds(llm, prompts, SamplingParams(max_tokens=1))
            return self.num_sequences * self.decode / max(_seconds(llm, prompts, params) - lead, 1e-9)
        times = [time.perf_counter(), *(time.perf_counter() for _ in llm.stream(prompts[0], params[0]))]
        return self.prefill / (times[1] - times[0]) if self.prefill else self.decode / (times[-1] - times[1])


def _seconds(
    llm: LLM, prompts: Sequence[dict[str, list[int]]], params: SamplingParams | Sequence[SamplingParams]
) -> float:
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start
