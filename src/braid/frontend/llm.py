"""The Python interface for callers that block."""

import os
from collections import abc
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Self

from braid.config.outputs import Metric, RequestOutput
from braid.config.sampling_params import SamplingParams
from braid.errors import BraidError
from braid.frontend.blocking import BlockingDriver
from braid.frontend.frontend import Frontend
from braid.frontend.prompts import Prompt
from braid.frontend.request import Request
from braid.text import Tokenizer
from braid.text.messages import Message


class LLM:
    """A loaded model. Calls from several threads share its batches.

    `model` is a folder, a file or a Hub id (`repo` or `repo:Q4_K_M`). docs/python.md lists the options.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._frontend = Frontend(model, options, BlockingDriver)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | abc.Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Completes the prompts together, and returns their results in order. All are checked before any runs."""
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            return self._generate([prompts], sampling_params, use_tqdm)
        return self._generate(list(prompts), sampling_params, use_tqdm)

    def chat(
        self,
        messages: abc.Sequence[Message] | abc.Sequence[abc.Sequence[Message]],
        sampling_params: SamplingParams | abc.Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several.

        The template options are `tools`, `chat_template`, `chat_template_kwargs`, `add_generation_prompt`,
        `continue_final_message` and `cache_salt`.
        """
        reader = self._frontend.reader
        are_several = isinstance(messages, abc.Sequence) and len(messages) > 0 and isinstance(messages[0], list | tuple)
        conversations = messages if are_several else [messages]
        prompts = [reader.chat_prompt(conversation, template_options) for conversation in conversations]
        return self._generate(prompts, sampling_params, use_tqdm)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Generator[RequestOutput, None, None]:
        """Yields what is new after each step. Closing the generator aborts the request."""
        return self._stream(self._frontend.reader.request(prompt, sampling_params))

    def stream_chat(
        self, messages: abc.Sequence[Message], sampling_params: SamplingParams | None = None, **template_options: Any
    ) -> Generator[RequestOutput, None, None]:
        """Streams the answer to one conversation, with the template options of `chat`."""
        reader = self._frontend.reader
        prompt = reader.chat_prompt(messages, template_options)
        return self._stream(reader.request(prompt, sampling_params))

    def get_tokenizer(self) -> Tokenizer:
        return self._frontend.reader.text.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the sampling parameters that the checkpoint recommends, which serve when a call gives none."""
        return self._frontend.reader.default_params()

    def get_metrics(self) -> list[Metric]:
        return self._frontend.metrics()

    def get_expert_load(self) -> dict[str, Any]:
        """Returns the tokens of each expert and rank in the window, and where the experts are. Needs `enable_eplb`."""
        return self._frontend.expert_load()

    def close(self) -> None:
        """Frees the weights, the cache, the threads and the ranks."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, request: Request) -> Generator[RequestOutput, None, None]:
        """Streams a request from a generator that holds `self`, so that the ranks last as long as the stream."""
        yield from self._frontend.driver.stream(request)

    def _generate(
        self, prompts: list[Any], params: SamplingParams | abc.Sequence[SamplingParams] | None, use_tqdm: bool
    ) -> list[RequestOutput]:
        all_params = params if isinstance(params, abc.Sequence) else [params] * len(prompts)
        if len(all_params) != len(prompts):
            raise BraidError(f"there are {len(prompts)} prompts but {len(all_params)} sampling_params")
        reader = self._frontend.reader
        requests = [reader.request(prompt, own_params) for prompt, own_params in zip(prompts, all_params, strict=True)]
        return self._frontend.driver.generate(requests, show_progress=use_tqdm)
