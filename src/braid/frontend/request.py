"""One prompt and its choices, from sequences of ids to `RequestOutput`."""

from collections.abc import Mapping, Set

from braid.config.outputs import CompletionOutput, Logprob, RequestOutput
from braid.engine import Sequence
from braid.errors import BraidError
from braid.frontend.logprobs import Spell, describe
from braid.text import Detokenizer, Tokenizer


class Choice:
    """Follows one sequence. Tokens are *read* into text after each step, and *reported* when the caller asks."""

    def __init__(self, index: int, sequence: Sequence, tokenizer: Tokenizer | None, skipped: Set[int]) -> None:
        self.index, self.sequence = index, sequence
        params = sequence.params
        self._detokenizer = tokenizer and Detokenizer(
            tokenizer,
            sequence.token_ids,
            skipped,
            params.stop or (),
            params.include_stop_str_in_output,
        )
        self._num_read = self._num_reported = 0
        self._pieces: list[str] = []
        self._cumulative_logprob = 0.0
        self.finish_reason: str | None = None
        self._has_reported_end = False
        self._stop_reason: int | str | None = None

    @property
    def has_news(self) -> bool:
        return self._num_reported < self._num_read or bool(self.finish_reason and not self._has_reported_end)

    def read(self) -> None:
        """A stop string ends the choice at its token, whatever the sequence has after it."""
        sequence, detokenizer = self.sequence, self._detokenizer
        while self._num_read < sequence.num_generated:
            token = sequence.token_ids[sequence.num_prompt_tokens + self._num_read]
            self._num_read += 1
            is_stop_token = sequence.finish_reason == "stop" and self._num_read == sequence.num_generated
            if detokenizer and (not is_stop_token or sequence.params.include_stop_str_in_output):
                self._pieces.append(detokenizer.push(token, may_stop=self._num_read > sequence.params.min_tokens))
                if detokenizer.stopped_by:
                    self.finish_reason, self._stop_reason = "stop", detokenizer.stopped_by
                    return
        self.finish_reason, self._stop_reason = sequence.finish_reason, sequence.stop_reason
        if self.finish_reason and detokenizer:
            self._pieces.append(detokenizer.flush())

    def report(self, spell: Spell) -> CompletionOutput:
        sequence, start, stop = self.sequence, self._num_reported, self._num_read
        token_ids = sequence.token_ids[sequence.num_prompt_tokens + start : sequence.num_prompt_tokens + stop]
        text, self._pieces, self._num_reported = "".join(self._pieces), [], stop
        logprobs, self._has_reported_end = None, bool(self.finish_reason)
        if sequence.params.logprobs is not None:
            logprobs = []
            for token, each in zip(token_ids, sequence.logprobs[start:stop], strict=True):
                logprobs.append(describe(token, each, spell))
                self._cumulative_logprob += each.logprob
        return CompletionOutput(
            index=self.index,
            text=text,
            token_ids=token_ids,
            logprobs=logprobs,
            cumulative_logprob=None if logprobs is None else self._cumulative_logprob,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )


class Request:
    def __init__(
        self, id: str, prompt: str | None, sequences: list[Sequence], tokenizer: Tokenizer | None, skipped: Set[int]
    ) -> None:
        """The text leaves out the `skipped` tokens."""
        self.id, self._prompt, self._first = id, prompt, sequences[0]
        self._prompt_token_ids = list(self._first.token_ids)
        self._spell: Spell = tokenizer.decode if tokenizer else lambda _: None
        self._has_reported = False
        self.choices = [Choice(index, sequence, tokenizer, skipped) for index, sequence in enumerate(sequences)]

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    @property
    def has_news(self) -> bool:
        """The first report waits for the first choice, which scores the prompt."""
        choices = self.choices if self._has_reported else self.choices[:1]
        return any(choice.has_news for choice in choices)

    def report(self) -> RequestOutput:
        """What is new since the last report."""
        for sequence in (choice.sequence for choice in self.choices if choice.finish_reason == "error"):
            cause = sequence.constraint and sequence.constraint.error()
            cause = cause or "the logits are not finite (damaged weights?), or all are ruled out"
            raise BraidError(f"no token could be chosen: {cause}")
        prompt_logprobs: list[Mapping[int, Logprob] | None] | None = None
        if self._first.params.prompt_logprobs is not None and not self._has_reported:
            scored = zip(
                self._prompt_token_ids[1:], self._first.prompt_logprobs, strict=False
            )  # an abort cuts it short
            prompt_logprobs = [None, *(describe(token, each, self._spell) for token, each in scored)]
        self._has_reported = True
        return RequestOutput(
            request_id=self.id,
            prompt=self._prompt,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=[choice.report(self._spell) for choice in self.choices if choice.has_news],
            finished=self.finished,
            num_cached_tokens=self._first.num_cached_tokens or 0,
        )
