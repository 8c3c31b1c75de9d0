"""An engine with the requests that are in it. For one thread at a time."""

from braid.config.outputs import Metric
from braid.engine import Engine, Sequence
from braid.frontend.request import Choice, Request
from braid.runtime.ranks.replicas import Replicas


class Ledger:
    def __init__(self, engine: Engine | Replicas) -> None:
        self.engine = engine
        self._choices: dict[Sequence, tuple[Request, Choice]] = {}  # the unfinished ones, oldest first

    def add(self, request: Request) -> None:
        for choice in request.choices:
            self._choices[choice.sequence] = request, choice
            self.engine.add(choice.sequence)

    def abort(self, request: Request) -> None:
        for choice in request.choices:
            self.engine.finish(choice.sequence, "abort")
        self._read([choice.sequence for choice in request.choices if choice.sequence in self._choices])

    def step(self) -> list[Request]:
        """Returns the requests that may have news."""
        try:
            return self._read(self.engine.step())
        except BaseException:
            # Ctrl-C can land between any two lines of bookkeeping, so trust only the tokens.
            self._read(self.engine.restart(list(self._choices)))
            raise

    def _read(self, sequences: list[Sequence]) -> list[Request]:
        requests: dict[Request, None] = {}
        for sequence in sequences:
            request, choice = self._choices[sequence]
            requests[request] = None
            choice.read()
            if choice.finish_reason:
                self.engine.finish(sequence, choice.finish_reason)
                del self._choices[sequence]
        return list(requests)

    def metrics(self) -> list[Metric]:
        by_position = [
            Metric("braid:spec_decode_num_accepted_tokens_per_pos", count, {"position": str(position)})
            for position, count in enumerate(self.engine.accepted_by_position)
        ]
        return [Metric(f"braid:{name}", value) for name, value in self.engine.metrics().items()] + by_position
