"""How many tokens to draft: a fixed number, or as many as pay."""

from collections import defaultdict, deque
from dataclasses import dataclass
from statistics import median
from weakref import WeakKeyDictionary

from braid.engine.sequence import Sequence

_MEMORY = 0.92  # what is left of a sequence's record after each step with drafts
_PROBE_SHARE = 0.007  # of the time, at most, goes to drafts that are not expected to pay
_FIRST_COST = 0.3


@dataclass(slots=True)
class _Record:
    accepted: float
    checked: float  # drafts after a rejected one say nothing
    num_idle_steps: int = 0

    def add(self, num_drafts: int, num_accepted: int, memory: float) -> None:
        self.accepted = memory * self.accepted + num_accepted
        self.checked = memory * self.checked + min(num_accepted + 1, num_drafts)


class DraftLength:
    def __init__(self, limit: int) -> None:
        self.limit = limit

    def choose(self, sequence: Sequence, num_running: int) -> int:
        return self.limit

    def note_drafts(self, sequence: Sequence, num_drafts: int, num_accepted: int) -> None: ...

    def note_step(self, num_sequences: int, num_rows: int, num_drafts: int, seconds: float) -> None: ...


class AdaptiveLength(DraftLength):
    """With n drafts that are each right with probability p, a step gives 1 + p + ... + p^n tokens in 1 + cost * n times
    the time. p is each sequence's own. The cost depends on the batch's size, and comes from pairs of consecutive
    steps with different n, so that neither the context's length nor the machine's load misleads it."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self._overall = _Record(1.4, 2)
        self._costs: dict[int, deque[float]] = defaultdict(lambda: deque([_FIRST_COST], maxlen=9))
        self._last_step, self._num_steps = (0, 0.0, 0.0), 0

    def choose(self, sequence: Sequence, num_running: int) -> int:
        if sequence not in self._records:
            self._records[sequence] = _Record(2 * self._overall.accepted / self._overall.checked, 2)
        record, costs = self._records[sequence], self._costs[num_running.bit_length()]
        chance, cost = record.accepted / record.checked, median(costs)
        count, tokens = 0, 1.0
        while count < self.limit and (tokens + chance ** (count + 1)) * (1 + cost * count) > tokens * (
            1 + cost * (count + 1)
        ):
            count += 1
            tokens += chance**count
        if count:  # now and then one less, to keep measuring the cost
            return count - (self._num_steps % (4 if len(costs) < 5 else 32) == 3)
        record.num_idle_steps += 1
        return int(record.num_idle_steps * _PROBE_SHARE > cost)

    def note_drafts(self, sequence: Sequence, num_drafts: int, num_accepted: int) -> None:
        record = self._records[sequence]
        # An old record counts for little. So one or two probes that are right start the drafts again.
        record.add(num_drafts, num_accepted, 0.5 if record.num_idle_steps else _MEMORY)
        record.num_idle_steps = 0
        self._overall.add(num_drafts, num_accepted, 0.98)

    def note_step(self, num_sequences: int, num_rows: int, num_drafts: int, seconds: float) -> None:
        self._num_steps += 1
        (size, count_before, seconds_before), count = self._last_step, num_drafts / num_sequences
        is_decode = num_rows == num_sequences + num_drafts
        self._last_step = (num_sequences * is_decode, count, seconds)
        if is_decode and size == num_sequences and abs(count - count_before) >= 0.25:
            (few, short), (many, long) = sorted([(count, seconds), (count_before, seconds_before)])
            cost = (long - short) / max(many * short - few * long, 1e-9)
            self._costs[size.bit_length()].append(min(max(cost, 0.02), 1.0))
