"""Makes a request with a slow constraint pay for it. Masks are computed within a step, so all others wait for them."""

from collections.abc import Hashable

from braid.engine.chunk import Chunk
from braid.engine.queue import request_key
from braid.engine.sequence import Sequence

_FREE_SECONDS = 0.005  # that a request's masks may take in each step, far more than those of a usual schema do


class MaskDebts:
    """Has a request sit steps out until the model has run for as long as its masks took.

    A slow constraint thus takes about half of the time at most. It loses nothing while no other request runs.
    """

    def __init__(self) -> None:
        self._seconds: dict[Hashable, float] = {}  # by request, all above zero

    def note_step(self, chunks: list[Chunk], model_seconds: float) -> None:
        """Charges the chunks' masks to their requests, and pays the rest of the step's time off every debt."""
        charged: dict[Hashable, float] = {}
        for chunk in chunks:
            if chunk.mask_seconds:
                key = request_key(chunk.sequence)
                charged[key] = charged.get(key, -_FREE_SECONDS) + chunk.mask_seconds
        for key, seconds in charged.items():
            self._seconds[key] = self._seconds.get(key, 0.0) + seconds
        self._seconds = {key: owed - model_seconds for key, owed in self._seconds.items() if owed > model_seconds}

    def debtors(self, running: list[Sequence]) -> set[Sequence]:
        """Returns the running sequences that sit the next batch out. If no others would run, all is forgiven."""
        if not self._seconds:
            return set()
        debtors = {sequence for sequence in running if request_key(sequence) in self._seconds}
        if all(sequence in debtors or sequence.is_paused for sequence in running):
            self.forgive()
            return set()
        return debtors

    def forgive(self) -> None:
        self._seconds = {}
