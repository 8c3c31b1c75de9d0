"""Finds the logprobs of a reply's content among those of all its tokens."""

from collections.abc import Mapping

from braid.config.outputs import CompletionOutput, Logprob
from braid.errors import BraidError
from braid.server.routes.openai_common import token_logprobs
from braid.server.service import Service
from braid.server.wire import Json

MAX_LOGPROBS_IN_RESPONSE = 2**17  # streamed too, since its last events repeat them all


class ContentLogprobs:
    """Holds tokens back until the parser has settled their text. Those of reasoning, markers and calls are dropped."""

    def __init__(self, service: Service, num_top: int) -> None:
        self._service = service
        self._num_top = num_top
        self._held: list[tuple[int, Mapping[int, Logprob]]] = []
        self._num_logprobs = 0

    def add(self, output: CompletionOutput) -> None:
        self._held += zip(output.token_ids, output.logprobs or (), strict=True)

    def take(self, text: str, *, opens_block: bool) -> list[Json]:
        """Returns the entries of the tokens that spell this newest content."""
        pieces = [self._service.token_bytes(token) for token, _ in self._held]
        spelled = b"".join(pieces)
        start = spelled.rfind(text.encode())
        end = start + len(text.encode())
        if start < 0:  # the text has a replacement character, or begins inside a token that was taken
            start = 0
            end = len(spelled)

        taken = []
        offset = 0
        num_passed = 0
        while offset < end:
            offset += len(pieces[num_passed])
            if offset > start or not opens_block:
                taken.append(self._held[num_passed])
            num_passed += 1
        del self._held[:num_passed]

        self._num_logprobs += len(taken) * (1 + self._num_top)
        if self._num_logprobs > MAX_LOGPROBS_IN_RESPONSE:
            raise BraidError(
                f"the response would have more than the limit of {MAX_LOGPROBS_IN_RESPONSE:,} logprobs; "
                "lower top_logprobs or max_output_tokens"
            )
        return [token_logprobs(self._service, token, entries, num_top=self._num_top) for token, entries in taken]
