"""The error that users are meant to see."""


class BraidError(ValueError):
    """A checkpoint, option or request that cannot be used. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))
