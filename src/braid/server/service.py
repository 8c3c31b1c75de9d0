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
from braid.frontend.async_llm import AsyncLLM
from braid.frontend.background import Subscription
from braid.frontend.prompts import ChatPrompt, Prompt
from braid.frontend.request import Request
from braid.server.errors import ApiError
from braid.server.metrics import Metrics
from braid.text.call_parsers import Part
from braid.text.dialect import MARKERS, Tools, detect
from braid.text.grammar import ToolRule
from braid.text.reply_parser import ReplyParser

Result = TypeVar("Result")


@dataclass(kw_only=True)
class Chat:
    messages: list[dict[str, Any]]
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the fields of SamplingParams that were set
    tools: Tools = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one that is required
    is_parallel: bool = True
    template_options: Mapping[str, Any] = field(default_factory=dict)
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the template


class Delta(NamedTuple):
    """What is new of one choice. The choices of several prompts are numbered through."""

    number: int
    parts: list[Part]
    finish_reason: str | None  # "stop", "length" or "tool_calls"
    output: CompletionOutput
    result: RequestOutput


class Reply:
    def __init__(
        self, subscription: Subscription, parsers: list[ReplyParser], max_calls: float, metrics: Metrics, began: float
    ) -> None:
        """Without parsers, all text is content."""
        self._subscription, self._parsers, self._max_calls = subscription, parsers, max_calls
        self._metrics, self._began = metrics, began
        self.num_prompt_tokens = sum(request.choices[0].sequence.num_prompt_tokens for request in subscription.requests)
        self.num_cached_tokens = self.num_output_tokens = self.num_reasoning_tokens = 0
        self._num_calls = [0] * len(parsers)

    async def __aiter__(self) -> AsyncIterator[Delta]:
        last_times: dict[int, float] = {}
        num_choices = len(self._subscription.requests[0].choices)
        async for index, result in self._subscription:
            now = time.monotonic()
            if index in last_times:
                self._metrics.observe("inter_token_latency_seconds", now - last_times[index])
            else:
                self._metrics.observe("time_to_first_token_seconds", now - self._began)
                self.num_cached_tokens += result.num_cached_tokens
            last_times[index] = now
            if result.finished:
                self._metrics.observe("e2e_request_latency_seconds", now - self._began)
            for output in result.outputs:
                self.num_output_tokens += len(output.token_ids)
                parts, reason = (
                    self._parse(output) if self._parsers else ([Part("content", output.text)], output.finish_reason)
                )
                yield Delta(index * num_choices + output.index, parts, reason, output, result)

    def _parse(self, output: CompletionOutput) -> tuple[list[Part], str | None]:
        parser, reason, kept = self._parsers[output.index], output.finish_reason, []
        self.num_reasoning_tokens += len(output.token_ids) * parser.is_thinking
        for part in parser.feed(output.text) + (parser.finish(reason == "stop") if reason else []):
            self._num_calls[output.index] += part.kind == "call"
            kept += [part] if self._num_calls[output.index] <= self._max_calls else []
        return kept, "tool_calls" if reason == "stop" and self._num_calls[output.index] else reason


class Service:
    def __init__(
        self,
        llm: AsyncLLM,
        names: Sequence[str],
        metrics: Metrics,
        overrides: Mapping[str, Any],
        variables: Mapping[str, Any],
    ) -> None:
        """`overrides` replace fields of the template's dialect, and `variables` are the template's defaults."""
        self.names, self.metrics, self.reader, self.runner = names, metrics, llm._reader, llm._runner
        self.tokenizer, self.created = llm.get_tokenizer(), int(time.time())
        self.dialect = replace(detect(self.tokenizer._template(True)), **overrides)
        self._llm, self._variables = llm, variables
        self._helpers = ThreadPoolExecutor(4, "braid-prompts")

    @property
    def failure(self) -> str:
        """Why the engine has stopped, if it has."""
        if (ranks := self._llm._ranks) and ranks.failure:
            return str(ranks.failure)
        return "" if self.runner.is_alive else "the engine has stopped"

    def close(self) -> None:
        self._llm.close()

    def expert_load(self) -> dict[str, Any]:
        return self._llm.get_expert_load()

    def reset_prefix_cache(self) -> None:
        self.runner.reset_prefix_cache()

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token stands for, which may be part of a character."""
        return self.tokenizer._bytes_of(token)

    def name(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            raise ApiError(
                404,
                f"the model {asked[:200]!r} does not exist; served are {', '.join(self.names)}",
                "model",
                "model_not_found",
            )
        return asked or self.names[0]

    async def offload(self, work: Callable[[], Result]) -> Result:
        """For what takes time in proportion to a request, which must not hold the other streams up."""
        return await asyncio.get_running_loop().run_in_executor(self._helpers, work)

    def chat_prompt(self, chat: Chat) -> ChatPrompt:
        variables = {**self._variables, **chat.variables}
        prompt = self.reader.chat_prompt(
            chat.messages, tools=chat.tools or None, chat_template_kwargs=variables, **chat.template_options
        )
        # The flag may say that a model reasons although its template does not.
        return (
            prompt._replace(start="open")
            if self.dialect.start_after(prompt.text) == "open"
            and not chat.template_options.get("continue_final_message")
            else prompt
        )

    async def chat(self, chat: Chat) -> Reply:
        began, params = time.monotonic(), self._params({"max_tokens": None, **chat.sampling})
        tools = (
            []
            if chat.tool_choice == "none"
            else [tool for tool in chat.tools if chat.tool_name in (None, tool["function"]["name"])]
        )
        is_required = chat.tool_choice == "required"
        if is_required and not tools:
            raise BraidError(
                f"tool_choice needs {f'the tool {chat.tool_name!r}' if chat.tool_name else 'a tool'} in tools"
            )
        is_single = not chat.is_parallel or chat.tool_name is not None
        rule = (
            ToolRule(tools, self.dialect, is_required, is_single)
            if is_required or (tools and params.structured_outputs)
            else None
        )

        def prepare() -> tuple[ChatPrompt, Request]:
            prompt = self.chat_prompt(chat)
            return prompt, self.reader.request(prompt, params, rule, MARKERS if tools else MARKERS[:2])

        prompt, request = await self.offload(prepare)
        parsers = [ReplyParser(self.dialect, prompt.start, tools) for _ in request.choices]
        return Reply(self._submit([request]), parsers, 1 if is_single else float("inf"), self.metrics, began)

    async def complete(self, prompts: Callable[[], list[Prompt]], sampling: Mapping[str, Any]) -> Reply:
        began, params = time.monotonic(), self._params(sampling)
        requests = await self.offload(lambda: [self.reader.request(prompt, params) for prompt in prompts()])
        return Reply(self._submit(requests), [], 0, self.metrics, began)

    def _params(self, sampling: Mapping[str, Any]) -> SamplingParams:
        return replace(self.reader.default_params(), **sampling)

    def _submit(self, requests: list[Request]) -> Subscription:
        """The work ends with the route's task, however that ends."""
        subscription, task = self.runner.submit(requests), asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: self.runner.abort(requests))
        return subscription
