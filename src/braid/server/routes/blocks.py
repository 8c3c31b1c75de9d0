"""A reply as a list of blocks that open, grow and close, as Anthropic's messages and OpenAI's responses have it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from braid.server.service import Delta, Reply


@dataclass
class Block:
    kind: str  # "reasoning", "content" or "call"
    number: int
    name: str = ""  # a call's
    text: str = ""  # a call's arguments


class Blocks:
    last: Delta  # from the first event on

    def __init__(self, reply: Reply) -> None:
        self._reply, self.all = reply, list[Block]()

    async def __aiter__(self) -> AsyncIterator[tuple[Literal["open", "grow", "close"], Block, str]]:
        """There is at least one block. Each event has the text that it adds."""
        async for delta in self._reply:
            self.last = delta
            is_empty = self.last.finish_reason and not self.all and not self.last.parts
            for kind, text in [("content", "")] if is_empty else self.last.parts:
                if kind == "call" or (kind != "arguments" and not (self.all and self.all[-1].kind == kind)):
                    if self.all:
                        yield "close", self.all[-1], ""
                    self.all.append(Block(kind, len(self.all), text if kind == "call" else ""))
                    yield "open", self.all[-1], ""
                if kind != "call" and text:
                    self.all[-1].text += text
                    yield "grow", self.all[-1], text
        yield "close", self.all[-1], ""
