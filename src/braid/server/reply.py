"""The one stream that answers a request, whichever protocol it came by."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from braid.config.outputs import CompletionOutput, RequestOutput
from braid.frontend.background import Subscription
from braid.server.metrics import Metrics
from braid.text.call_parsers import Part
from braid.text.reply_parser import ReplyParser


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
        max_tokens: int | None,
        parsers: Sequence[ReplyParser] = (),
        is_single_call: bool = False,
    ) -> None:
        """`parsers` has one for each choice. Without them, all text is content. `max_tokens` is the client's."""
        self._subscription = subscription
        self._metrics = metrics
        self._began = began  # by `time.monotonic`
        self._max_tokens = max_tokens
        self._parsers = parsers
        self._is_single_call = is_single_call
        self._num_calls = [0] * len(parsers)  # by choice
        self._num_tokens: Counter[int] = Counter()  # by choice
        self._first_time: float | None = None  # of any result
        self._last_times: dict[int, float] = {}  # of each prompt's latest result
        self.num_prompt_tokens = sum(len(request.prompt_token_ids) for request in subscription.requests)
        self.num_cached_tokens = 0
        self.num_output_tokens = 0
        self.num_reasoning_tokens = 0
        self.has_filled_context = False  # whether a choice ended for lack of context, before its `max_tokens`

    async def __aiter__(self) -> AsyncIterator[Delta]:
        num_choices = len(self._subscription.requests[0].choices)
        async for prompt_index, result in self._subscription:
            self._note_result(prompt_index, result)
            for drawn in result.outputs:
                output = _emptied(drawn) if self._max_tokens == 0 else drawn
                number = prompt_index * num_choices + output.index
                self._count(number, output)
                parts, finish_reason = self._parse(output)
                yield Delta(number=number, parts=parts, finish_reason=finish_reason, output=output, result=result)

    def timings(self) -> dict[str, float]:
        """Returns the counts and speeds so far, under llama.cpp's names. The prompt's time includes any wait."""
        first_time = self._first_time or self._began
        last_time = max(self._last_times.values(), default=first_time)
        num_computed = self.num_prompt_tokens - self.num_cached_tokens
        num_timed = self.num_output_tokens - len(self._num_tokens)  # a choice's first token comes with the prompt
        return {
            "cache_n": self.num_cached_tokens,
            "prompt_n": num_computed,
            **_speeds("prompt", num_computed, first_time - self._began),
            "predicted_n": self.num_output_tokens,
            **_speeds("predicted", num_timed, last_time - first_time),
        }

    def _note_result(self, prompt_index: int, result: RequestOutput) -> None:
        """Records the latencies that a result ends, and the cached tokens that a prompt's first one reports."""
        now = time.monotonic()
        if self._first_time is None:
            self._first_time = now
        if prompt_index in self._last_times:
            self._metrics.observe("inter_token_latency_seconds", now - self._last_times[prompt_index])
        else:
            self._metrics.observe("time_to_first_token_seconds", now - self._began)
            self.num_cached_tokens += result.num_cached_tokens
        self._last_times[prompt_index] = now
        if result.finished:
            self._metrics.observe("e2e_request_latency_seconds", now - self._began)

    def _count(self, number: int, output: CompletionOutput) -> None:
        self.num_output_tokens += len(output.token_ids)
        self._num_tokens[number] += len(output.token_ids)
        if output.finish_reason == "length" and self._num_tokens[number] != self._max_tokens:
            self.has_filled_context = True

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


def _emptied(output: CompletionOutput) -> CompletionOutput:
    """Returns a choice's only output without its token, for a request that asked for none."""
    logprobs = None if output.logprobs is None else output.logprobs[:0]
    return replace(output, text="", token_ids=[], logprobs=logprobs, finish_reason="length", stop_reason=None)


def _speeds(phase: str, num_tokens: int, seconds: float) -> dict[str, float]:
    """Returns the time of a phase and its speed, which is 0 if there was nothing to measure."""
    is_measured = num_tokens > 0 and seconds > 0
    return {
        f"{phase}_ms": round(1000 * seconds, 3),
        f"{phase}_per_token_ms": round(1000 * seconds / num_tokens, 3) if is_measured else 0.0,
        f"{phase}_per_second": round(num_tokens / seconds, 3) if is_measured else 0.0,
    }
