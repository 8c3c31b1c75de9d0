"""JSON whose long lists are encoded as they grow, so that no moment has the whole to encode or to copy."""

from collections.abc import Iterable, Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from braid.server.wire import encode

_WRITE_BYTES = 2**18


class EncodedList(list[bytes]):
    """A JSON list, held as runs of encoded items. Lists may share a run, which then takes memory once."""

    @classmethod
    def of(cls, items: Iterable[Any]) -> "EncodedList":
        """Encodes the items one by one, which lets other threads run in between."""
        run = b",".join(encode(item).encode() for item in items)
        return cls([run] if run else [])


def pieces_of(value: Any) -> Iterator[bytes]:
    """Yields the JSON of a value in which objects, and lists of them, may hold an `EncodedList`."""
    if isinstance(value, EncodedList):
        yield from _enclosed(b"[", ([run] for run in value), b"]")
    elif isinstance(value, dict):
        members = ([encode(key).encode(), b":", *pieces_of(item)] for key, item in value.items())
        yield from _enclosed(b"{", members, b"}")
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from _enclosed(b"[", map(pieces_of, value), b"]")
    else:
        yield encode(value).encode()


def _enclosed(opening: bytes, members: Iterable[Iterable[bytes]], closing: bytes) -> Iterator[bytes]:
    yield opening
    for index, member in enumerate(members):
        if index > 0:
            yield b","
        yield from member
    yield closing


class PiecewiseResponse(Response):
    """A JSON response that is sent a little at a time, at the pace of its reader."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.status_code = 200
        self.background = None
        self._pieces = pieces
        length = sum(map(len, pieces))
        self.raw_headers = [(b"content-type", b"application/json"), (b"content-length", str(length).encode())]

    @property
    def body(self) -> bytes:  # type: ignore[override]
        return b"".join(self._pieces)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        unsent = bytearray()
        for piece in self._pieces:
            if len(unsent) >= _WRITE_BYTES:
                await send({"type": "http.response.body", "body": bytes(unsent), "more_body": True})
                unsent.clear()
            unsent += piece
        await send({"type": "http.response.body", "body": bytes(unsent)})
