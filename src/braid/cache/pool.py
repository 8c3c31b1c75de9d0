"""Numbered units of memory."""


class Pool:
    """Hands out the unit that was freed last, and a fresh one only when none is free, so that the memory that has
    been touched is no more than was once in use."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._num_touched = 0

    @property
    def num_used(self) -> int:
        return self._num_touched - len(self._free)

    def take(self) -> int:
        if self._free:
            return self._free.pop()
        self._num_touched += 1
        return self._num_touched - 1

    def give(self, unit: int) -> None:
        self._free.append(unit)

    def used(self) -> set[int]:
        return set(range(self._num_touched)) - set(self._free)
