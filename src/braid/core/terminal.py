"""Keeps text from a model, a file or a client from acting on the terminal that shows it."""

import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline


def printable(text: str) -> str:
    """Returns the text with its control characters spelled out, so that no escape code is left."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
