"""The one request that all protocols become, and the one stream that answers it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

from braid.config.outputs import CompletionOutput, RequestOutput
from braid.config.sampling_params import SamplingParams
from braid.errors import BraidError
from braid.frontend.background import BackgroundDriver, Subscription
from braid.frontend.frontend import Frontend
from braid.frontend.prompts import ChatPrompt, Prompt
from braid.frontend.request import Request
from braid.server.errors import ApiError
from braid.server.metrics import Metrics
from braid.text.call_parsers import Part
from braid.text.dialect import MARKERS, THINK, THINK_END, Tools, detect
from braid.text.grammar import ToolRule
from braid.text.reply_parser import ReplyParser

Result = TypeVar("Result")

_NUM_PROMPT_THREADS = 4
_MAX_QUOTED_CHARACTERS = 200  # of a client's own words in an error


@dataclass(kw_only=True)
class Chat:
    """A conversation to answer, whichever protocol it came by."""

    messages: list[dict[str, Any]]
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the fields of SamplingParams that were set
    tools: Tools = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one that is required
    is_parallel: bool = True  # whether the reply may have several calls
    template_options: Mapping[str, Any] = field(default_factory=dict)
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the template

    @property
    def is_single_call(self) -> bool:
        """Whether the reply may have at most one call."""
        return not self.is_parallel or self.tool_name is not None

    def callable_tools(self) -> Tools:
        """Returns the tools that the reply may call. The prompt lists all of them nonetheless."""
        if self.tool_choice == "none":
            return []
        tools = [tool for tool in self.tools if self.tool_name in (None, tool["function"]["name"])]
        if self.tool_choice == "required" and not tools:
            wanted = f"the tool {self.tool_name!r}" if self.tool_name else "a tool"
            raise BraidError(f"tool_choice needs {wanted} in tools")
        return tools


class Delta(NamedTuple):
    """What is new of one choice. The choices of several prompts are numbered through."""

    number: int
    parts: list[Part]
    finish_reason: str | None  # "stop", "length" or "tool_calls"
    output: CompletionOutput
    result: RequestOutput


class Reply:
    """The answer to one HTTP request, as a stream of deltas. It counts tokens and times them as they pass."""

    def __init__(
        self,
        subscription: Subscription,
        metrics: Metrics,
        began: float,
        *,
        parsers: Sequence[ReplyParser] = (),
        is_single_call: bool = False,
    ) -> None:
        """`parsers` has one for each choice. Without them, all text is content."""
        self._subscription = subscription
        self._metrics = metrics
        self._began = began  # by `time.monotonic`
        self._parsers = parsers
        self._is_single_call = is_single_call
        self._num_calls = [0] * len(parsers)  # by choice
        self._last_times: dict[int, float] = {}  # of each prompt's latest result
        self.num_prompt_tokens = sum(len(request.prompt_token_ids) for request in subscription.requests)
        self.num_cached_tokens = 0
        self.num_output_tokens = 0
        self.num_reasoning_tokens = 0

    async def __aiter__(self) -> AsyncIterator[Delta]:
        num_choices = len(self._subscription.requests[0].choices)
        async for prompt_index, result in self._subscription:
            self._note_result(prompt_index, result)
            for output in result.outputs:
                self.num_output_tokens += len(output.token_ids)
                parts, finish_reason = self._parse(output)
                yield Delta(
                    number=prompt_index * num_choices + output.index,
                    parts=parts,
                    finish_reason=finish_reason,
                    output=output,
                    result=result,
                )

    def _note_result(self, prompt_index: int, result: RequestOutput) -> None:
        """Records the latencies that a result ends, and the cached tokens that a prompt's first one reports."""
        now = time.monotonic()
        if prompt_index in self._last_times:
            self._metrics.observe("inter_token_latency_seconds", now - self._last_times[prompt_index])
        else:
            self._metrics.observe("time_to_first_token_seconds", now - self._began)
            self.num_cached_tokens += result.num_cached_tokens
        self._last_times[prompt_index] = now
        if result.finished:
            self._metrics.observe("e2e_request_latency_seconds", now - self._began)

    def _parse(self, output: CompletionOutput) -> tuple[list[Part], str | None]:
        """Returns a choice's new text as parts, and its finish reason as the protocols name it."""
        if not self._parsers:
            return [Part("content", output.text)], output.finish_reason
        parser = self._parsers[output.index]
        if parser.is_thinking:
            self.num_reasoning_tokens += len(output.token_ids)
        parts = parser.feed(output.text)
        has_stopped = output.finish_reason == "stop"
        if output.finish_reason:
            parts += parser.finish(has_stopped)

        kept = []
        for part in parts:
            if part.kind == "call":
                self._num_calls[output.index] += 1
            is_surplus = self._is_single_call and self._num_calls[output.index] > 1
            if not is_surplus:
                kept.append(part)
        if has_stopped and self._num_calls[output.index] > 0:
            return kept, "tool_calls"
        return kept, output.finish_reason


class Service:
    """A loaded model as the routes see it. Whoever makes one closes it, which closes its front end."""

    def __init__(
        self,
        frontend: Frontend[BackgroundDriver],
        names: Sequence[str],
        *,
        metrics_prefix: str = "braid",
        dialect_overrides: Mapping[str, Any] | None = None,
        template_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`dialect_overrides` replace fields of the template's dialect, and `template_defaults` are its variables."""
        text = frontend.reader.text
        self.names = names  # that the model answers to
        self.created = int(time.time())
        self.reader = frontend.reader
        self.tokenizer = text.tokenizer
        self.metrics = Metrics(frontend.metrics, names[0], metrics_prefix)
        detected = detect(text.renderer.template_source(has_tools=True))
        self.dialect = replace(detected, **(dialect_overrides or {}))
        self._frontend = frontend
        self._codec = text.codec
        self._template_defaults = template_defaults or {}
        self._prompt_threads = ThreadPoolExecutor(_NUM_PROMPT_THREADS, thread_name_prefix="braid-prompts")

    @property
    def failure(self) -> str:
        """Why the engine has stopped, or "" while it is healthy."""
        return self._frontend.failure

    def close(self) -> None:
        self._frontend.close()

    def expert_load(self) -> dict[str, Any]:
        return self._frontend.expert_load()

    def reset_prefix_cache(self) -> None:
        self._frontend.driver.reset_prefix_cache()

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token stands for, which may be part of a character."""
        return self._codec.bytes_of(token)

    def name(self, asked: str | None) -> str:
        """Returns the model's name for a response: the one that was asked for, which must be served, or the first."""
        if not asked:
            return self.names[0]
        if asked not in self.names:
            message = f"the model {asked[:_MAX_QUOTED_CHARACTERS]!r} does not exist; served are {', '.join(self.names)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return asked

    async def offload(self, work: Callable[[], Result]) -> Result:
        """Runs work on another thread. What takes time in proportion to a request must not hold other streams up."""
        return await asyncio.get_running_loop().run_in_executor(self._prompt_threads, work)

    def chat_prompt(self, chat: Chat) -> ChatPrompt:
        """Renders and encodes a conversation. It blocks, so routes call it through `offload`."""
        options = {
            "tools": chat.tools or None,
            "chat_template_kwargs": {**self._template_defaults, **chat.variables},
            **chat.template_options,
        }
        return self.reader.chat_prompt(chat.messages, options, model_reasons=self.dialect.reasons)

    async def chat(self, chat: Chat) -> Reply:
        """Submits a conversation, and returns its reply, which is divided into reasoning, content and calls."""
        began = time.monotonic()
        params = self._params({"max_tokens": None, **chat.sampling})
        tools = chat.callable_tools()
        is_required = chat.tool_choice == "required"
        tool_rule = None
        if is_required or (tools and params.structured_outputs):
            tool_rule = ToolRule(tools, self.dialect, is_required=is_required, is_single=chat.is_single_call)
        markers = MARKERS if tools else (THINK, THINK_END)

        def prepare() -> tuple[ChatPrompt, Request]:
            prompt = self.chat_prompt(chat)
            return prompt, self.reader.request(prompt, params, tool_rule=tool_rule, kept_markers=markers)

        prompt, request = await self.offload(prepare)
        parsers = [ReplyParser(self.dialect, prompt.start, tools) for _ in request.choices]
        return Reply(self._submit([request]), self.metrics, began, parsers=parsers, is_single_call=chat.is_single_call)

    async def complete(self, prompts: Callable[[], list[Prompt]], sampling: Mapping[str, Any]) -> Reply:
        """Submits plain prompts, and returns their reply. `prompts` is called on another thread."""
        began = time.monotonic()
        params = self._params(sampling)
        requests = await self.offload(lambda: [self.reader.request(prompt, params) for prompt in prompts()])
        return Reply(self._submit(requests), self.metrics, began)

    def _params(self, sampling: Mapping[str, Any]) -> SamplingParams:
        return replace(self.reader.default_params(), **sampling)

    def _submit(self, requests: list[Request]) -> Subscription:
        """Submits requests, which are aborted when the route's task ends, however it does."""
        route_task = asyncio.current_task()
        assert route_task is not None
        subscription = self._frontend.driver.subscribe()
        subscription.submit(requests)
        route_task.add_done_callback(lambda _: subscription.abort())
        return subscription
