"""A reply as a list of blocks that open, grow and close, as Anthropic's messages and OpenAI's responses have it."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from braid.config.outputs import CompletionOutput
from braid.server.service import Reply
from braid.server.wire import Json
from braid.text.call_parsers import Part

BlockKind = Literal["reasoning", "content", "call"]
Change = Literal["open", "grow", "close"]


@dataclass
class Block:
    """A stretch of reasoning or of content, or one tool call."""

    kind: BlockKind
    number: int
    name: str = ""  # of a call's function
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # the reply ran out of tokens in it, or it is a call that broke off

    @property
    def text(self) -> str:
        """The block's text so far, which for a call is its arguments."""
        return "".join(self.pieces)

    def arguments(self) -> Json | None:
        """Returns a call's arguments, or None if they are not finished."""
        try:
            arguments = from_json(self.text, allow_inf_nan=False)
        except ValueError:
            return None
        return arguments if isinstance(arguments, dict) else None


class Blocks:
    """Reads a reply of one choice, and gathers its parts into blocks. A reply with any token has at least one block."""

    def __init__(self, reply: Reply, on_output: Callable[[CompletionOutput], None] | None = None) -> None:
        """`on_output` sees the new tokens before the changes that they make."""
        self._reply = reply
        self._on_output = on_output
        self.all: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None  # the token or the string that ended the reply

    async def __aiter__(self) -> AsyncIterator[tuple[Change, Block, str]]:
        """Yields each change, with its block and the text that it adds."""
        async for delta in self._reply:
            self.finish_reason = delta.finish_reason
            self.stop_reason = delta.output.stop_reason
            if self._on_output is not None:
                self._on_output(delta.output)
            parts = delta.parts
            if delta.finish_reason and self._reply.num_output_tokens and not self.all and not parts:
                parts = [Part("content", "")]
            for part in parts:
                block = self._block_opened_by(part)
                if block is not None:
                    if self.all:
                        yield "close", self._close(is_out_of_tokens=False), ""
                    self.all.append(block)
                    yield "open", block, ""
                if part.kind != "call" and part.text:
                    self.all[-1].pieces.append(part.text)
                    yield "grow", self.all[-1], part.text
        if self.all:
            yield "close", self._close(is_out_of_tokens=self.finish_reason == "length"), ""

    def _close(self, *, is_out_of_tokens: bool) -> Block:
        """Decides whether the last block is whole, and returns it."""
        block = self.all[-1]
        block.is_cut = block.arguments() is None if block.kind == "call" else is_out_of_tokens
        return block

    def _block_opened_by(self, part: Part) -> Block | None:
        """Returns the empty block that a part opens, or None if the part belongs to the last block."""
        if part.kind == "call":
            return Block("call", number=len(self.all), name=part.text)
        if part.kind == "arguments" or (self.all and self.all[-1].kind == part.kind):
            return None
        return Block(part.kind, number=len(self.all))
