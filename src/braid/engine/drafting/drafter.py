"""The interface of whatever guesses tokens. A wrong guess costs time, and never changes the output."""

from collections.abc import Set

from braid.cache import Lease
from braid.engine.chunk import Chunk


class Drafter:
    def keep(self, leases: Set[Lease]) -> None:
        """Comes first in a step. The sequences of any other leases have ended."""

    def propose(self, chunks: list[Chunk]) -> None:
        """Gives each chunk up to its `max_drafts` drafts."""

    def hidden_targets(self, chunks: list[Chunk]) -> list[int]:
        """Where the model is to save the hidden states of the chunks' rows, if the drafter reads them."""
        return []

    def observe(self, chunks: list[Chunk]) -> None:
        """Comes after the model's pass and before the commit. The chunks now have only the drafts that were right."""
