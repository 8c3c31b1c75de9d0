"""Bounds a step in time: on a CPU, a fixed number of prompt tokens can hold every stream up for many seconds."""

_LEAST_ROWS = 16  # of prompts in a step, however slow that is
_IDLE_FACTOR = 4  # a step may take this much longer while no stream waits for it


class Pacer:
    def __init__(self, seconds: float | None) -> None:
        self._seconds, self._rows_per_second = seconds, 0.0

    def max_rows(self, limit: int, num_running: int, is_streaming: bool) -> int:
        if self._seconds is None:
            return limit
        affordable = self._rows_per_second * self._seconds * (1 if is_streaming else _IDLE_FACTOR)
        return min(limit, max(int(affordable), num_running + _LEAST_ROWS))

    def note_prefill(self, num_rows: int, seconds: float) -> None:
        """A short step is slow for each row, so it lowers the estimate only if it took over half of the bound."""
        rate, is_long = num_rows / max(seconds, 1e-9), seconds > (self._seconds or 0) / 2
        self._rows_per_second = rate if is_long else max(rate, self._rows_per_second)
