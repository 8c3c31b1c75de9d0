"""Turns the sequences of one prompt into `RequestOutput`s.

A reply ends in one of two places. The engine, which sees only ids, ends a sequence at a stop token or at its length,
on an abort, or on an error. A stop string can be seen only here, in the text. `Choice.read` weighs the two, and
`Choice.finish_reason` is the only one that callers see.
"""

from collections.abc import Mapping

from braid.config.outputs import CompletionOutput, Logprob, RequestOutput
from braid.engine import Sequence
from braid.errors import BraidError
from braid.frontend.logprobs import Spell, describe
from braid.text import Detokenizer


class Choice:
    """Follows one sequence. Tokens are *read* into text after each step, and *reported* when the caller asks."""

    def __init__(self, index: int, sequence: Sequence, detokenizer: Detokenizer | None) -> None:
        self.index = index
        self.sequence = sequence
        self.finish_reason: str | None = None
        self._stop_reason: int | str | None = None  # the stop token or stop string, if the caller gave it
        self.failure = ""  # why no token could be chosen, with the finish reason "error"
        self._detokenizer = detokenizer
        self._token_ids: list[int] = []  # those that have been read, kept here since the sequence is released
        self._num_reported = 0
        self._has_reported_end = False
        self._unreported_text: list[str] = []
        self._cumulative_logprob = 0.0

    @property
    def has_news(self) -> bool:
        """Whether a token or the end has been read but not reported."""
        if self._num_reported < len(self._token_ids):
            return True
        return self.finish_reason is not None and not self._has_reported_end

    @property
    def _may_stop(self) -> bool:
        return len(self._token_ids) > self.sequence.params.min_tokens

    def read(self) -> None:
        """Reads the sequence's new tokens, and decides whether the choice has ended, and why.

        A stop string comes first: it ends the choice at its token, whatever the sequence has after that.
        """
        sequence = self.sequence
        stop_string = self._read_tokens()
        if stop_string is not None:
            self._end("stop", stop_string)
        elif sequence.finish_reason is not None:
            self._end(sequence.finish_reason, sequence.stop_reason)

    def report(self, spell: Spell) -> CompletionOutput:
        """Returns what has been read since the last report."""
        sequence = self.sequence
        token_ids = self._token_ids[self._num_reported :]
        text = "".join(self._unreported_text)
        self._unreported_text = []
        self._num_reported = len(self._token_ids)
        self._has_reported_end = self.finish_reason is not None

        entries = None
        if sequence.params.logprobs is not None:
            entries = []
            for token, logprobs in zip(token_ids, sequence.logprobs[: len(token_ids)], strict=True):
                entries.append(describe(token, logprobs, spell))
                self._cumulative_logprob += logprobs.logprob
            del sequence.logprobs[: len(token_ids)]
        return CompletionOutput(
            index=self.index,
            text=text,
            token_ids=token_ids,
            logprobs=entries,
            cumulative_logprob=None if entries is None else self._cumulative_logprob,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )

    def _read_tokens(self) -> str | None:
        """Turns new tokens into text. If one completes a stop string, reads no further and returns that string."""
        sequence = self.sequence
        detokenizer = self._detokenizer
        new_tokens = sequence.token_ids[sequence.num_prompt_tokens + len(self._token_ids) :]
        if detokenizer is None:
            self._token_ids += new_tokens
            return None
        for token in new_tokens:
            if detokenizer.stopped_by:
                break
            self._token_ids.append(token)
            is_stop_token = sequence.finish_reason == "stop" and len(self._token_ids) == sequence.num_generated
            if not is_stop_token or sequence.params.include_stop_str_in_output:
                self._unreported_text.append(detokenizer.push(token, may_stop=self._may_stop))
        return detokenizer.stopped_by

    def _end(self, finish_reason: str, stop_reason: int | str | None) -> None:
        if self.finish_reason is not None:  # after an interrupted step, a choice may be read again
            return
        if finish_reason == "error":
            self.failure = _cause_of_error(self.sequence)
        if self._detokenizer is not None:
            may_stop = self._may_stop and finish_reason in ("stop", "length")
            self._unreported_text.append(self._detokenizer.flush(may_stop))
            if self._detokenizer.stopped_by:
                finish_reason = "stop"
                stop_reason = self._detokenizer.stopped_by
        self._stop_reason = stop_reason
        self.finish_reason = finish_reason


class Request:
    """One prompt and its `n` choices."""

    def __init__(
        self, id: str, prompt: str | None, sequences: list[Sequence], *, detokenizer: Detokenizer | None, spell: Spell
    ) -> None:
        """Each choice gets a copy of the `detokenizer`. Without one, the results have no text."""
        self.id = id
        self.prompt_token_ids = list(sequences[0].token_ids)
        self.choices = [
            Choice(index, sequence, detokenizer.after(self.prompt_token_ids) if detokenizer else None)
            for index, sequence in enumerate(sequences)
        ]
        self._prompt = prompt
        self._first_sequence = sequences[0]  # the one that scores the prompt
        self._spell = spell
        self._has_reported = False

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    @property
    def num_cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the prefix cache. Any thread may ask, at any time."""
        return self._first_sequence.num_cached_tokens or 0

    @property
    def has_news(self) -> bool:
        """Whether there is anything to report. The first report waits for the first choice, which scores the prompt."""
        if not self._has_reported:
            return self.choices[0].has_news
        return any(choice.has_news for choice in self.choices)

    def report(self) -> RequestOutput:
        """Returns what is new since the last report. Raises `BraidError` if any choice has failed."""
        for choice in self.choices:
            if choice.finish_reason == "error":
                raise BraidError(f"no token could be chosen: {choice.failure}")
        prompt_logprobs = None if self._has_reported else self._prompt_logprobs()
        self._has_reported = True
        return RequestOutput(
            request_id=self.id,
            prompt=self._prompt,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=[choice.report(self._spell) for choice in self.choices if choice.has_news],
            finished=self.finished,
            num_cached_tokens=self.num_cached_tokens,
        )

    def _prompt_logprobs(self) -> list[Mapping[int, Logprob] | None] | None:
        """Returns the entries of each prompt token, if they were asked for. The first token has none."""
        sequence = self._first_sequence
        if sequence.params.prompt_logprobs is None:
            return None
        scored = zip(self.prompt_token_ids[1:], sequence.prompt_logprobs, strict=False)  # an abort cuts them short
        return [None, *(describe(token, logprobs, self._spell) for token, logprobs in scored)]


def _cause_of_error(sequence: Sequence) -> str:
    if sequence.constraint and (cause := sequence.constraint.error()):
        return cause
    if sequence.params.allowed_token_ids or sequence.params.bad_words:
        return "allowed_token_ids or bad_words rule out all that may come next, or the logits are not finite"
    return "the logits are not finite (damaged weights?), or all are ruled out"
