"""The Python interface for asyncio."""

import asyncio
import os
import uuid
import weakref
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Self

from braid.config.outputs import Metric, RequestOutput
from braid.config.sampling_params import SamplingParams
from braid.errors import BraidError
from braid.frontend.background import Runner
from braid.frontend.llm import Loaded
from braid.frontend.prompts import Prompt
from braid.frontend.request import Request
from braid.text.messages import Message


class AsyncLLM(Loaded):
    """A loaded model whose engine has a thread of its own. It takes `LLM`'s options, and blocks while it loads."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._runner = Runner(self._load(model, options))
        self._close = weakref.finalize(self, self._runner.close)
        self._named: dict[str, Request | None] = {}  # None: not yet in the engine

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, *, request_id: str | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields what is new after each step. Closing the generator, or cancelling its task, aborts the request."""
        return self._stream(lambda: self._reader.request(prompt, sampling_params), request_id)

    def stream_chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        request_id: str | None = None,
        **template_options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`stream` for one conversation, with the template options of `LLM.chat`."""
        reader = self._reader
        return self._stream(
            lambda: reader.request(reader.chat_prompt(messages, **template_options), sampling_params), request_id
        )

    async def abort(self, request_id: str) -> None:
        """The stream ends with the finish reason "abort". An id that is not running is ignored."""
        if request := self._named.pop(request_id, None):
            self._runner.abort([request])

    def get_metrics(self) -> list[Metric]:
        return self._runner.metrics + self._expert_metrics()

    def close(self) -> None:
        """Frees the weights, the cache, the threads and the ranks. Running streams raise RuntimeError."""
        self._close()
        self._end_ranks()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _stream(
        self, prepare: Callable[[], Request], request_id: str | None
    ) -> AsyncGenerator[RequestOutput, None]:
        name, request = request_id or uuid.uuid4().hex, None
        if name in self._named:
            raise BraidError(f"a request with the id {name!r} is running already")
        self._named[name] = None
        try:
            request = await asyncio.to_thread(prepare)  # encoding and grammars can take a while
            request.id, subscription = name, self._runner.submit([request])
            if name in self._named:
                self._named[name] = request
            else:
                self._runner.abort([request])
            async for _, output in subscription:
                yield output
        finally:
            if self._named.get(name) is request:
                self._named.pop(name, None)
            if request:
                self._runner.abort([request])
