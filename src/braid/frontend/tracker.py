"""Keeps track of which request each of the engine's sequences belongs to."""

from braid.config.outputs import Metric
from braid.engine import EngineLike, Sequence
from braid.frontend.request import Choice, Request


class RequestTracker:
    """An engine with the requests that are in it. Only one thread at a time may use it."""

    def __init__(self, engine: EngineLike) -> None:
        self.engine = engine
        self._unfinished: dict[Sequence, tuple[Request, Choice]] = {}  # oldest first

    def add(self, request: Request) -> None:
        for choice in request.choices:
            self._unfinished[choice.sequence] = (request, choice)
            self.engine.add(choice.sequence)

    def add_together(self, requests: list[Request]) -> None:
        """Adds the prompts of one call. They share places as one request, so that their number keeps nobody out."""
        for request in requests:
            for choice in request.choices:
                choice.sequence.request_id = requests[0].id
            self.add(request)

    def abort(self, request: Request) -> None:
        """Ends the request's unfinished choices with the finish reason "abort"."""
        sequences = [choice.sequence for choice in request.choices]
        for sequence in sequences:
            self.engine.finish(sequence, "abort")
        self._read([sequence for sequence in sequences if sequence in self._unfinished])

    def step(self) -> list[Request]:
        """Runs one step of the engine, and returns the requests that may have news."""
        try:
            return self._read(self.engine.step())
        except BaseException:
            # Ctrl-C can land between any two lines of bookkeeping, so the engine starts again from the tokens alone.
            self._read(self.engine.restart(list(self._unfinished)))
            raise

    def metrics(self) -> list[Metric]:
        metrics = [Metric(f"braid:{name}", value) for name, value in self.engine.metrics().items()]
        for position, count in enumerate(self.engine.accepted_by_position):
            metrics.append(Metric("braid:spec_decode_num_accepted_tokens_per_pos", count, {"position": str(position)}))
        return metrics

    def _read(self, sequences: list[Sequence]) -> list[Request]:
        """Has the choices of these sequences read their new tokens, and returns their requests, each once."""
        requests: dict[Request, None] = {}  # an ordered set
        for sequence in sequences:
            request, choice = self._unfinished[sequence]
            requests[request] = None
            choice.read()
            if choice.finish_reason:
                # The choice has the last word. After a stop string, this is how the engine learns of the end.
                self.engine.finish(sequence, choice.finish_reason)
                del self._unfinished[sequence]
                sequence.release()
        return list(requests)
