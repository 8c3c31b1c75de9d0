"""Text that is still growing, for parsers that are written as generators and yield None when they need more."""

from collections.abc import Generator

import regex

END = "\udfff"  # stands after the last character. No decoded text has a lone surrogate.

Match = regex.Match[str]
Pattern = regex.Pattern[str]


class SlipError(ValueError):
    """The text breaks its syntax in a way whose meaning is not plain."""


class Source:
    """A text and a position in it.

    What a parser reads must not depend on how the text arrives. So no match of a pattern may be the beginning of
    another of its matches, except in `take_run`.
    """

    def __init__(self, text: str = "", position: int = 0) -> None:
        self.text = text
        self.position = position

    def peek(self, pattern: Pattern) -> Generator[None, None, Match | None]:
        """Waits until the text shows whether the pattern comes next, and returns its match."""
        while True:
            match = pattern.match(self.text, self.position, partial=not self.text.endswith(END))
            if match is None or not match.partial:
                return match
            yield None

    def take(self, pattern: Pattern) -> Generator[None, None, Match | None]:
        """Moves past the pattern if it comes next, and returns its match."""
        match = yield from self.peek(pattern)
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: Pattern) -> Generator[None, None, Match]:
        """Moves past the pattern, which must come next."""
        match = yield from self.take(pattern)
        if match is None:
            raise SlipError
        return match

    def take_run(self, pattern: Pattern) -> Generator[None, None, str]:
        """Waits for a character, and takes as much of a run as has arrived."""
        while self.position == len(self.text):
            yield None
        match = pattern.match(self.text, self.position)
        if match is None:
            return ""
        self.position = match.end()
        return match[0]

    def take_character(self) -> str:
        """Takes a character that is known to have arrived."""
        character = self.text[self.position]
        if character == END:
            raise SlipError
        self.position += 1
        return character
