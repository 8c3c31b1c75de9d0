"""The Python interface."""

import logging
import os
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self

from braid.checkpoint import locate
from braid.config.options import Options
from braid.config.outputs import Metric, RequestOutput
from braid.config.sampling_params import SamplingParams
from braid.errors import BraidError
from braid.frontend.blocking import Dispatcher
from braid.frontend.prompts import Prompt, PromptReader
from braid.frontend.request import Request
from braid.frontend.tracker import Ledger
from braid.models import open_checkpoint
from braid.runtime.plan import Plan
from braid.text import Tokenizer, load_tokenizer
from braid.text.messages import Message

logger = logging.getLogger("braid")


class Loaded:
    """What `LLM` and `AsyncLLM` share."""

    def _load(self, model: str | os.PathLike[str], options: Mapping[str, Any]) -> Ledger:
        chosen = Options.from_keywords(options)
        checkpoint = open_checkpoint(locate(model, chosen.revision), chosen.hf_overrides)
        plan = Plan(checkpoint, chosen)
        if chosen.tokenizer is None:
            tokenizer = load_tokenizer(checkpoint.path, checkpoint.metadata, chosen.chat_template)
        elif not (tokenizer := load_tokenizer(locate(chosen.tokenizer, weights=False), None, chosen.chat_template)):
            raise BraidError(f"{chosen.tokenizer} has no tokenizer.json")
        if tokenizer is None:
            logger.warning("%s has no tokenizer: prompts must be token ids, and results have no text", checkpoint.path)
        started = plan.start(model)
        self._ranks, self._balancer = started.ranks, started.balancer
        self._end_ranks = weakref.finalize(self, started.ranks.close if started.ranks else lambda: None)
        self._reader = PromptReader(
            tokenizer, checkpoint.generation, plan.model.vocab_size, started.max_model_len, chosen.seed
        )
        return Ledger(started.engine)

    def get_tokenizer(self) -> Tokenizer:
        return self._reader.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Those that the checkpoint recommends, which serve when a call gives none."""
        return self._reader.default_params()

    def get_expert_load(self) -> dict[str, Any]:
        """The tokens of each expert and rank within the window, and where the experts are. Needs `enable_eplb`."""
        if self._balancer is None:
            raise BraidError("the experts' load is recorded only with enable_eplb")
        return self._balancer.dump()

    def _expert_metrics(self) -> list[Metric]:
        return self._balancer.metrics() if self._balancer else []


class LLM(Loaded):
    """A loaded model. `model` is a folder, a file or a Hub id (`repo` or `repo:Q4_K_M`); docs/python.md lists the
    options. Calls from several threads share its batches."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._dispatcher = Dispatcher(self._load(model, options))

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Completes the prompts together, and returns their results in order. All are checked before any runs."""
        listed = [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else list(prompts)
        return self._generate(listed, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several. The template options are `tools`, `chat_template`,
        `chat_template_kwargs`, `add_generation_prompt`, `continue_final_message` and `cache_salt`."""
        several = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        prompts = [self._reader.chat_prompt(each, **template_options) for each in (messages if several else [messages])]
        return self._generate(prompts, sampling_params, use_tqdm)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Generator[RequestOutput, None, None]:
        """Yields what is new after each step. Closing the generator aborts the request."""
        return self._stream(self._reader.request(prompt, sampling_params))

    def stream_chat(
        self, messages: Sequence[Message], sampling_params: SamplingParams | None = None, **template_options: Any
    ) -> Generator[RequestOutput, None, None]:
        """`stream` for one conversation, with the template options of `chat`."""
        return self._stream(
            self._reader.request(self._reader.chat_prompt(messages, **template_options), sampling_params)
        )

    def get_metrics(self) -> list[Metric]:
        with self._dispatcher.ledger() as ledger:
            return ledger.metrics() + self._expert_metrics()

    def close(self) -> None:
        """Frees the weights, the cache, the threads and the ranks."""
        self._dispatcher.close()
        self._end_ranks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, request: Request) -> Generator[RequestOutput, None, None]:
        with self._dispatcher.running([request]):
            while not (output := self._dispatcher.wait(request, whole=False)).finished:
                yield output
        yield output

    def _generate(
        self, prompts: list[Any], params: SamplingParams | Sequence[SamplingParams] | None, use_tqdm: bool
    ) -> list[RequestOutput]:
        listed = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(listed) != len(prompts):
            raise BraidError(f"there are {len(prompts)} prompts but {len(listed)} sampling_params")
        requests = [self._reader.request(prompt, each) for prompt, each in zip(prompts, listed, strict=True)]
        with self._dispatcher.running(requests):
            return [self._dispatcher.wait(request, whole=True) for request in _with_progress(requests, use_tqdm)]


def _with_progress(requests: list[Request], wanted: bool) -> Iterable[Request]:
    if not wanted or len(requests) < 2:
        return requests
    from tqdm import tqdm

    return tqdm(requests, desc="Generating", unit="prompt", disable=None)  # None: only on a terminal
