"""Bounds a step in time: on a CPU, a fixed number of prompt tokens can hold every stream up for many seconds."""

MIN_PREFILL_ROWS = 16  # a step may have this many, however slow that is
_IDLE_FACTOR = 4  # a step may take this much longer while no stream waits for it
_MIN_SECONDS = 1e-9  # a duration is taken to be at least this, so that it can be divided by


class Pacer:
    """Turns a bound on a step's seconds into one on its rows, at the speed of recent prefills. None is no bound."""

    def __init__(self, max_seconds: float | None) -> None:
        self._max_seconds = max_seconds
        self._rows_per_second = 0.0

    def max_rows(self, limit: int, num_running: int, *, is_streaming: bool) -> int:
        """Returns how many rows the next step may have, up to `limit`. Each running sequence gets at least one."""
        if self._max_seconds is None:
            return limit
        num_affordable = self._rows_per_second * self._max_seconds
        if not is_streaming:
            num_affordable *= _IDLE_FACTOR
        return min(limit, max(int(num_affordable), num_running + MIN_PREFILL_ROWS))

    def note_prefill(self, num_rows: int, seconds: float) -> None:
        """Updates the speed from a step that had prompt tokens."""
        if self._max_seconds is None:
            return
        rows_per_second = num_rows / max(seconds, _MIN_SECONDS)
        # A short step is slow for each row, so only one that took over half of the bound may lower the estimate.
        is_long = seconds > self._max_seconds / 2
        if is_long or rows_per_second > self._rows_per_second:
            self._rows_per_second = rows_per_second
