"""Logs how far a long prompt has been read, since on a CPU that can take minutes with no other sign of life."""

import logging
from typing import NamedTuple
from weakref import WeakKeyDictionary

from braid.engine.admission import is_idle_work
from braid.engine.chunk import Chunk
from braid.engine.sequence import Sequence

logger = logging.getLogger("braid")

_PERIOD_SECONDS = 5.0  # at least, between two lines about one prompt


class _Mark(NamedTuple):
    """Where a prompt was when it began, or when it was last logged."""

    position: int
    time: float


class ProgressLog:
    """Logs a line every few seconds for each prompt that is being read. It has only numbers, never a prompt's text."""

    def __init__(self) -> None:
        self._marks: WeakKeyDictionary[Sequence, _Mark] = WeakKeyDictionary()

    def note(self, chunk: Chunk, start_time: float, end_time: float) -> None:
        """Takes note of a chunk that has been computed between these times, and that has known tokens after it."""
        sequence = chunk.sequence
        mark = self._marks.get(sequence)
        if mark is None or mark.position > chunk.start:  # a preempted sequence may start again further back
            mark = _Mark(chunk.start, start_time)
        if end_time - mark.time >= _PERIOD_SECONDS:
            logger.info(
                "reading %s: %d of %d tokens, at %.0f a second",
                "a conversation ahead of its next turn" if is_idle_work(sequence) else "a prompt",
                chunk.stop,
                len(sequence.token_ids),
                (chunk.stop - mark.position) / (end_time - mark.time),
            )
            mark = _Mark(chunk.stop, end_time)
        self._marks[sequence] = mark
