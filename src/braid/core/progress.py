"""Shows how a long load is getting on: as a bar on a terminal, and otherwise in the log."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("braid")

_QUIET_SECONDS = 2.0  # a load that is over by then shows nothing
_BAR_SECONDS = 0.2  # between two updates of the bar
_LOG_SECONDS = 10.0  # between two lines of the log


@contextmanager
def showing_progress(total_bytes: int, loaded_bytes: Callable[[], int]) -> Iterator[None]:
    """Reports progress for as long as the block runs. Another thread calls `loaded_bytes`."""
    done = threading.Event()
    thread = threading.Thread(
        target=_report_until, args=(done, total_bytes, loaded_bytes), name="braid-progress", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _report_until(done: threading.Event, total_bytes: int, loaded_bytes: Callable[[], int]) -> None:
    if done.wait(_QUIET_SECONDS):
        return
    from tqdm import tqdm

    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    bar = tqdm(desc="Loading", total=total_bytes, unit="B", unit_scale=True, leave=False, disable=not on_terminal)
    with bar:
        while not done.is_set():
            num_bytes = min(loaded_bytes(), total_bytes)
            if on_terminal:
                bar.update(num_bytes - bar.n)
                done.wait(_BAR_SECONDS)
            else:
                logger.info("%d%% of the weights are loaded", 100 * num_bytes // max(total_bytes, 1))
                done.wait(_LOG_SECONDS)
