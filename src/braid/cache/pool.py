"""Three pools of reference-counted units under one budget of bytes."""

from collections.abc import Iterable

from braid.core.batch import Unit


class _Pool:
    def __init__(self, unit_bytes: int) -> None:
        self.unit_bytes = unit_bytes
        self.counts: list[int] = []
        self.resident: list[int] = []  # free, but still taking memory
        self.discarded: list[int] = []


class Pools:
    """Free units are reused before fresh ones, and are discarded when another pool needs their memory. Resident memory
    is therefore no more than was once in use, and never more than the budget, although each pool may fill it."""

    def __init__(self, unit_bytes: Iterable[int], budget: int) -> None:
        self.budget, self.used_bytes, self._resident_bytes = budget, 0, 0
        self._pools = [_Pool(size) for size in unit_bytes]
        self.discards: list[tuple[Unit, int]] = []  # for the backend, before the next step

    def take(self, kind: Unit) -> int:
        pool = self._pools[kind]
        self.used_bytes += pool.unit_bytes
        assert self.used_bytes <= self.budget
        if pool.resident:
            unit = pool.resident.pop()
        else:
            self._resident_bytes += pool.unit_bytes
            for other_kind, other in zip(Unit, self._pools, strict=True):
                while self._resident_bytes > self.budget and other.resident:
                    other.discarded.append(other.resident.pop())
                    self.discards.append((other_kind, other.discarded[-1]))
                    self._resident_bytes -= other.unit_bytes
            if not pool.discarded:
                pool.discarded.append(len(pool.counts))
                pool.counts.append(0)
            unit = pool.discarded.pop()
        pool.counts[unit] = 1
        return unit

    def share(self, kind: Unit, units: Iterable[int]) -> None:
        """Negative numbers stand for no unit, here and in `give`."""
        for unit in units:
            if unit >= 0:
                self._pools[kind].counts[unit] += 1

    def give(self, kind: Unit, units: Iterable[int]) -> None:
        pool = self._pools[kind]
        for unit in units:
            if unit >= 0:
                pool.counts[unit] -= 1
                if not pool.counts[unit]:
                    pool.resident.append(unit)
                    self.used_bytes -= pool.unit_bytes

    def is_shared(self, kind: Unit, unit: int) -> bool:
        return self._pools[kind].counts[unit] > 1

    def counts(self, kind: Unit) -> dict[int, int]:
        return {unit: count for unit, count in enumerate(self._pools[kind].counts) if count}
