"""One line of tokens, and the rules by which it grows and ends."""

import hashlib
import math
from collections import Counter
from collections.abc import Set
from typing import Protocol

from braid.cache import Lease
from braid.config.sampling_params import SamplingParams
from braid.core.draw import Draw, Logprobs, Sample

_GREEDY_BELOW = 1e-5  # a lower temperature is taken as zero
_KEY_STEP = 0x9E3779B97F4A7C15  # 2^64 / the golden ratio, which spreads consecutive positions over all bits


class Constraint(Protocol):
    """Says which tokens may come next."""

    def allowed(self, drafts: list[int]) -> tuple[bytes, bool]:
        """`Draw.allowed` after these drafts, and whether nothing is left but to end."""

    def advance(self, token: int) -> None: ...

    def error(self) -> str:
        """Why no token is allowed, if that is known."""


class Sequence:
    """Its tokens are *known* once they are in `token_ids`, and *committed* once their state is cached for good."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        *,
        index: int,
        seed: int,
        max_length: int,
        eos_tokens: Set[int],
        constraint: Constraint | None = None,
        cache_salt: str = "",
    ) -> None:
        self.token_ids, self.num_prompt_tokens = list(prompt), len(prompt)
        self.params, self.constraint, self.cache_salt = params, constraint, cache_salt
        self.max_length = max_length if params.max_tokens is None else min(max_length, len(prompt) + params.max_tokens)
        self.lease: Lease | None = None  # while it runs
        self.num_cached_tokens: int | None = None  # when it first ran
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # of the second token on
        self.finish_reason: str | None = None  # "stop", "length", "abort" or "error"
        self.stop_reason: int | str | None = None
        self._scores_prompt = params.prompt_logprobs is not None and index == 0
        self.turn_ends = eos_tokens
        self._eos_tokens = frozenset() if params.ignore_eos and not constraint else eos_tokens
        self._stop_tokens = frozenset(params.stop_token_ids or ())
        self._key = int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest())
        self._biases = list((params.logit_bias or {}).items())
        self._counts: Counter[int] = Counter()  # of generated tokens
        self._seen = set(prompt) if params.repetition_penalty != 1 else set()

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def first_logit_position(self) -> int:
        """Logits are wanted from here on, so no later position may come from the prefix cache."""
        if self._scores_prompt and len(self.prompt_logprobs) < self.num_prompt_tokens - 1:
            return len(self.prompt_logprobs)
        return len(self.token_ids) - 1

    def draw(self, position: int, drafts: list[int]) -> Draw:
        """What to do with the logits at this position, if the drafts up to it are right."""
        params = self.params
        if position + 1 < self.num_prompt_tokens:
            return Draw(given_token=self.token_ids[position + 1], num_logprobs=params.prompt_logprobs)
        drafts, biases, penalties = drafts[: position + 1 - len(self.token_ids)], self._biases, []
        allowed, must_end = self.constraint.allowed(drafts) if self.constraint else (b"", False)
        if self.num_generated + len(drafts) < params.min_tokens and not must_end:
            biases = biases + [(token, -math.inf) for token in self._stop_tokens | self._eos_tokens]
        if params.presence_penalty or params.frequency_penalty:
            presence, frequency = params.presence_penalty, params.frequency_penalty
            counts = self._counts + Counter(drafts) if drafts else self._counts
            penalties = [(token, presence + frequency * count) for token, count in counts.items()]
        return Draw(
            params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
            params.top_p,
            params.min_p,
            min(params.top_k, 2**30),
            (self._key + position * _KEY_STEP) % 2**64,
            biases,
            params.repetition_penalty,
            [*self._seen, *set(drafts) - self._seen] if self._seen else (),
            penalties,
            -1,
            params.logprobs,
            allowed,
        )

    def accept(self, position: int, sample: Sample) -> None:
        """Takes the outcome of `draw`."""
        token, logprobs = sample
        if token < 0:
            self.finish_reason = "error"
            return
        in_prompt = position + 1 < self.num_prompt_tokens
        if logprobs is not None:
            (self.prompt_logprobs if in_prompt else self.logprobs).append(logprobs)
        if in_prompt:
            return
        self.token_ids.append(token)
        self._counts[token] += 1
        if self.params.repetition_penalty != 1:
            self._seen.add(token)
        if token in self._eos_tokens:
            self.finish_reason = "stop"
        elif token in self._stop_tokens:
            self.finish_reason, self.stop_reason = "stop", token
        elif len(self.token_ids) >= self.max_length:
            self.finish_reason = "length"
        elif self.constraint:
            self.constraint.advance(token)
