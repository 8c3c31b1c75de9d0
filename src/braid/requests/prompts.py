"""Checks a request against the model before any of its work is queued."""

import dataclasses
import itertools
import random
from collections.abc import Iterable, Mapping
from typing import Any

from braid import validation as check
from braid.checkpoint import Config
from braid.engine import Sequence
from braid.errors import BraidError
from braid.requests.request import Request
from braid.sampling_params import SamplingParams
from braid.text import Tokenizer

Prompt = str | Mapping[str, Any]  # text, {"prompt": text} or {"prompt_token_ids": ids}

_TURN_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|end_of_text|>")  # configs often list only one
_PUBLISHED_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class PromptReader:
    def __init__(
        self, tokenizer: Tokenizer | None, generation: Config, vocab_size: int, max_model_len: int, seed: int | None
    ) -> None:
        self._tokenizer, self._generation = tokenizer, generation
        self._vocab_size, self.max_model_len = vocab_size, max_model_len
        self._random, self._ids = random.Random(seed), itertools.count()
        listed = generation.values.get("eos_token_id")
        ends = list(listed) if isinstance(listed, list) else [listed]
        if tokenizer:
            named = set(tokenizer.convert_tokens_to_ids(_TURN_ENDS)) & set(tokenizer.all_special_ids)
            ends += [tokenizer.eos_token_id, *named]
        self._eos_tokens = frozenset(token for token in ends if isinstance(token, int) and 0 <= token < vocab_size)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise BraidError("this model has no tokenizer.json; pass tokenizer=, or give prompt_token_ids")
        return self._tokenizer

    def default_params(self) -> SamplingParams:
        values = self._generation.values
        return SamplingParams(**{name: values[name] for name in _PUBLISHED_DEFAULTS if name in self._generation})

    def request(self, prompt: Prompt, params: SamplingParams | None) -> Request:
        if not isinstance(params, SamplingParams | None):
            raise BraidError(f"sampling_params must be a SamplingParams, not {type(params).__name__}")
        # A checked copy: the caller may have changed the fields, and may do so again.
        params = self.default_params() if params is None else dataclasses.replace(params)
        text, token_ids = self._read(prompt)
        self._check_tokens("a logit_bias token id", params.logit_bias or ())
        self._check_tokens("a stop token id", params.stop_token_ids or ())
        for name in ("logprobs", "prompt_logprobs"):
            check.integer(name, getattr(params, name) or 0, -1, self._vocab_size)
        tokenizer = self.tokenizer if params.stop else self._tokenizer if params.detokenize else None
        seed = self._random.getrandbits(64) if params.seed is None else params.seed
        sequences = [
            Sequence(
                token_ids, params, index=index, seed=seed, max_length=self.max_model_len, eos_tokens=self._eos_tokens
            )
            for index in range(params.n)
        ]
        return Request(str(next(self._ids)), text, sequences, tokenizer)

    def _read(self, prompt: Prompt) -> tuple[str | None, list[int]]:
        given = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(given, Mapping) or not given or given.keys() - {"prompt", "prompt_token_ids"}:
            raise BraidError('a prompt must be a string, {"prompt": text} or {"prompt_token_ids": [...]}')
        ids = given["prompt_token_ids"] if "prompt_token_ids" in given else self.tokenizer.encode(given["prompt"])
        token_ids = self._check_tokens("a prompt token id", ids)
        if not token_ids:
            raise BraidError("the prompt is empty")
        if len(token_ids) >= self.max_model_len:
            raise BraidError(
                f"the prompt has {len(token_ids)} tokens, but the maximum context length (max_model_len) is "
                f"{self.max_model_len} tokens, including the reply"
            )
        return given.get("prompt"), token_ids

    def _check_tokens(self, name: str, tokens: Iterable[Any]) -> list[int]:
        size = self._vocab_size
        listed = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if not isinstance(listed, Iterable):
            raise BraidError(f"token ids must be a list, not {type(tokens).__name__}")
        return [
            token if type(token) is int and 0 <= token < size else check.integer(name, token, 0, size - 1)
            for token in listed
        ]
