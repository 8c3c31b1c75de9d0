"""A reply as a list of blocks that open, grow and close, as Anthropic's messages and OpenAI's responses have it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from braid.server.service import Reply
from braid.text.call_parsers import Part

BlockKind = Literal["reasoning", "content", "call"]
Change = Literal["open", "grow", "close"]


@dataclass
class Block:
    """A stretch of reasoning or of content, or one tool call."""

    kind: BlockKind
    number: int
    name: str = ""  # of a call's function
    text: str = ""  # for a call, its arguments


class Blocks:
    """Reads a reply of one choice, and gathers its parts into blocks. There is always at least one block."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self.all: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None  # the token or the string that ended the reply

    async def __aiter__(self) -> AsyncIterator[tuple[Change, Block, str]]:
        """Yields each change, with its block and the text that it adds."""
        async for delta in self._reply:
            self.finish_reason = delta.finish_reason
            self.stop_reason = delta.output.stop_reason
            parts = delta.parts
            if delta.finish_reason and not self.all and not parts:
                parts = [Part("content", "")]
            for part in parts:
                block = self._block_opened_by(part)
                if block is not None:
                    if self.all:
                        yield "close", self.all[-1], ""
                    self.all.append(block)
                    yield "open", block, ""
                if part.kind != "call" and part.text:
                    self.all[-1].text += part.text
                    yield "grow", self.all[-1], part.text
        yield "close", self.all[-1], ""

    def _block_opened_by(self, part: Part) -> Block | None:
        """Returns the empty block that a part opens, or None if the part belongs to the last block."""
        if part.kind == "call":
            return Block("call", number=len(self.all), name=part.text)
        if part.kind == "arguments" or (self.all and self.all[-1].kind == part.kind):
            return None
        return Block(part.kind, number=len(self.all))
