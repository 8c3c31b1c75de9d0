"""What the front end asks of an engine, whether that is one engine or several replicas that act as one."""

from typing import Protocol

from braid.engine.sequence import Sequence


class EngineLike(Protocol):
    """Takes sequences and advances them a step at a time. Only one thread at a time may call it."""

    @property
    def has_work(self) -> bool:
        """Whether a step would do anything. Paused sequences do not count, nor does idle work that they keep out."""

    @property
    def accepted_by_position(self) -> list[int]:
        """The number of accepted draft tokens for each position within a draft."""

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence."""

    def finish(self, sequence: Sequence, reason: str) -> None:
        """Ends a sequence from outside, wherever it is. One that has ended already stays as it is."""

    def step(self) -> list[Sequence]:
        """Runs one step, and returns the sequences that have a new token or have failed."""

    def restart(self, sequences: list[Sequence]) -> list[Sequence]:
        """Recovers from an interrupted step, given all open sequences. Returns those that must be read again."""

    def reset_prefix_cache(self) -> None:
        """Evicts all cached state that no running sequence holds."""

    def metrics(self) -> dict[str, float]:
        """Returns the gauges and counters by name."""
