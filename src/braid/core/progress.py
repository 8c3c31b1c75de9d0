"""Shows how a long load is getting on: as a bar on a terminal, and otherwise in the log."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("braid")

_QUIET_SECONDS = 2.0  # a load that is over by then shows nothing
_BAR_SECONDS, _LOG_SECONDS = 0.2, 10.0


@contextmanager
def showing_progress(total_bytes: int, loaded_bytes: Callable[[], int]) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        from tqdm import tqdm

        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        with tqdm(
            desc="Loading", total=total_bytes, unit="B", unit_scale=True, leave=False, disable=not on_terminal
        ) as bar:
            while not done.is_set():
                loaded = min(loaded_bytes(), total_bytes)
                bar.update(loaded - bar.n)
                if not on_terminal:
                    logger.info("%d%% of the weights are loaded", 100 * loaded // max(total_bytes, 1))
                done.wait(_BAR_SECONDS if on_terminal else _LOG_SECONDS)

    thread = threading.Thread(target=watch, name="braid-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
