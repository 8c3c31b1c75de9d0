"""Finds the logprobs of a reply's content among those of all its tokens."""

from braid.config.outputs import CompletionOutput, Logprob
from braid.server.routes.openai_common import finite_logprob, spell
from braid.server.service import Service
from braid.server.wire import Json


class ContentLogprobs:
    """Holds tokens back until the parser has settled their text. Those of reasoning, markers and calls are dropped."""

    def __init__(self, service: Service, num_top: int) -> None:
        self._service = service
        self._num_top = num_top
        self._held: list[Json] = []

    def add(self, output: CompletionOutput) -> None:
        for token, entries in zip(output.token_ids, output.logprobs or (), strict=True):
            by_rank = sorted(entries.items(), key=lambda item: item[1].rank)
            top = [self._described(best, entry) for best, entry in by_rank[: self._num_top]]
            self._held.append(self._described(token, entries[token]) | {"top_logprobs": top})

    def _described(self, token: int, entry: Logprob) -> Json:
        token_bytes = list(self._service.token_bytes(token))
        return {"token": spell(self._service, token), "logprob": finite_logprob(entry), "bytes": token_bytes}

    def take(self, text: str, *, opens_block: bool) -> list[Json]:
        """Returns the entries of the tokens that spell this newest content."""
        spelled = b"".join(bytes(entry["bytes"]) for entry in self._held)
        start = spelled.rfind(text.encode())
        end = start + len(text.encode())
        if start < 0:  # the text has a replacement character, or begins inside a token that was taken
            start = 0
            end = len(spelled)

        taken = []
        offset = 0
        num_passed = 0
        for entry in self._held:
            if offset >= end:
                break
            offset += len(entry["bytes"])
            num_passed += 1
            if offset > start or not opens_block:
                taken.append(entry)
        del self._held[:num_passed]
        return taken
