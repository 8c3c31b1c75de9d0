"""The one request that all protocols become, and the one stream that answers it."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from braid.config.sampling_params import SamplingParams
from braid.errors import BraidError
from braid.frontend.background import BackgroundDriver, Subscription
from braid.frontend.frontend import Frontend
from braid.frontend.prompts import ChatPrompt, Prompt
from braid.frontend.request import Request
from braid.server.errors import ApiError
from braid.server.metrics import Metrics
from braid.server.reply import Delta, Reply
from braid.text.dialect import MARKERS, THINK, THINK_END, Tools, detect
from braid.text.grammar import ToolRule
from braid.text.reply_parser import ReplyParser

__all__ = ["Chat", "Delta", "Reply", "Service"]

Result = TypeVar("Result")

_NUM_PROMPT_THREADS = 4
_MAX_QUOTED_CHARACTERS = 200  # of a client's own words in an error
_NO_SEED = -1


@dataclass(kw_only=True)
class Chat:
    """A conversation to answer, whichever protocol it came by."""

    messages: list[dict[str, Any]]
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the fields of SamplingParams that were set
    tools: Tools = ()  # a function whose "strict" is true is held to its schema
    deferred_tools: Tools = ()  # that the reply may call, although the prompt's head does not list them
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one that is required
    allowed_tool_names: Set[str] | None = None  # if the reply may call only some of the tools
    is_parallel: bool = True  # whether the reply may have several calls
    priority: int = 0  # lower goes first
    template_options: Mapping[str, Any] = field(default_factory=dict)  # the fields of ChatOptions, and "cache_salt"
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the template

    @property
    def is_single_call(self) -> bool:
        """Whether the reply may have at most one call."""
        return not self.is_parallel or self.tool_name is not None

    def listed_tools(self) -> Tools:
        """Returns the tools as the prompt's head lists them, whichever of them the reply may call."""
        listed = []
        for tool in self.tools:
            function = {key: value for key, value in tool["function"].items() if key != "strict"}
            listed.append({**tool, "function": function})
        return listed

    def callable_tools(self) -> Tools:
        """Returns the tools that the reply may call."""
        if self.tool_choice == "none":
            return []
        tools = [*self.tools, *self.deferred_tools]
        names = self.allowed_tool_names if self.tool_name is None else {self.tool_name}
        if names is not None:
            if missing := names - {tool["function"]["name"] for tool in tools}:
                raise BraidError(f"tool_choice needs the tool {min(missing)[:_MAX_QUOTED_CHARACTERS]!r} in tools")
            tools = [tool for tool in tools if tool["function"]["name"] in names]
        if self.tool_choice == "required" and not tools:
            raise BraidError("tool_choice needs a tool in tools")
        return tools


class Service:
    """A loaded model as the routes see it. Whoever makes one closes it, which closes its front end."""

    def __init__(
        self,
        frontend: Frontend[BackgroundDriver],
        names: Sequence[str],
        *,
        answers_any_name: bool = False,
        metrics_prefix: str = "braid",
        dialect_overrides: Mapping[str, Any] | None = None,
        template_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`dialect_overrides` replace fields of the template's dialect, and `template_defaults` are its variables."""
        text = frontend.reader.text
        self.names = names  # that the model answers to
        self.answers_any_name = answers_any_name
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
        if asked not in self.names and not self.answers_any_name:
            message = f"the model {asked[:_MAX_QUOTED_CHARACTERS]!r} does not exist; served are {', '.join(self.names)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return asked

    async def offload(self, work: Callable[[], Result]) -> Result:
        """Runs work on another thread. What takes time in proportion to a request must not hold other streams up."""
        return await asyncio.get_running_loop().run_in_executor(self._prompt_threads, work)

    def chat_prompt(self, chat: Chat) -> ChatPrompt:
        """Renders and encodes a conversation. It blocks, so routes call it through `offload`."""
        options = {
            "tools": chat.listed_tools() or None,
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
        return Reply(
            self._submit([request]),
            self.metrics,
            began,
            max_tokens=chat.sampling.get("max_tokens"),
            parsers=parsers,
            is_single_call=chat.is_single_call,
        )

    async def complete(self, prompts: Callable[[], list[Prompt]], sampling: Mapping[str, Any]) -> Reply:
        """Submits plain prompts, and returns their reply. `prompts` is called on another thread."""
        began = time.monotonic()
        params = self._params(sampling)
        requests = await self.offload(lambda: [self.reader.request(prompt, params) for prompt in prompts()])
        return Reply(
            self._submit(requests), self.metrics, began, max_tokens=sampling.get("max_tokens", params.max_tokens)
        )

    def _params(self, sampling: Mapping[str, Any]) -> SamplingParams:
        """Returns the checkpoint's defaults under these fields, some of whose values mean more than in Python."""
        fields = dict(sampling)
        if fields.get("seed") == _NO_SEED:
            fields["seed"] = None
        if fields.get("max_tokens") == 0:  # the engine draws one token, which the reply drops
            fields["max_tokens"] = 1
        return replace(self.reader.default_params(), **fields)

    def _submit(self, requests: list[Request]) -> Subscription:
        """Submits requests, which are aborted when the route's task ends, however it does."""
        route_task = asyncio.current_task()
        assert route_task is not None
        subscription = self._frontend.driver.subscribe()
        subscription.submit(requests)
        route_task.add_done_callback(lambda _: subscription.abort())
        return subscription
