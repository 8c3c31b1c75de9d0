"""What runs the engine's batches. All arguments are plain data."""

from collections.abc import Callable
from typing import Protocol

from braid.core.batch import Batch, Unit
from braid.core.draw import Draw, Sample


class Executor(Protocol):
    def submit(self, batch: Batch, draws: list[Draw]) -> Callable[[], list[Sample]]:
        """Starts the model. The function waits for its end, and makes one draw for each logit row. Several batches may
        be under way, whose functions are called in their order."""

    def draft(self, stage: int, batch: Batch, draws: list[Draw]) -> list[Sample]:
        """Runs one stage of the draft head, at once."""

    def discard(self, units: list[tuple[Unit, int]]) -> None:
        """Frees the memory of these units of the cache, whose contents are no longer needed."""
