"""Ranks as local processes. Each runs this module, and not the user's program, which needs no `__main__` guard."""

import contextlib
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

from braid.errors import BraidError, EngineError
from braid.runtime.ranks.group import Ranks, Seat, settle_in

_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(int(sys.argv[1]))"
_GRACE_SECONDS = 0.2  # for the death of a rank to be noticed before the errors that it causes in the others


class Processes(Ranks):
    def __init__(self, kind: Callable[[], Any], count: int) -> None:
        """Each rank is an instance of `kind`."""
        super().__init__()
        self._folder = tempfile.mkdtemp(prefix="braid-")
        store = partial(_file_store, os.path.join(self._folder, "store"))
        self.seats = [Seat(rank, "local", rank, count, rank, "127.0.0.1", store) for rank in range(count)]
        self.processes: list[subprocess.Popen[bytes]] = []
        self._lines: list[tuple[Connection[Any, Any], deque[Future[Any]], threading.Lock]] = []
        try:
            for rank in range(count):
                ours, theirs = Pipe()
                with theirs:
                    command = [sys.executable, "-c", _MAIN, str(theirs.fileno()), *map(str, sys.path)]
                    # In a session of their own, they get no Ctrl-C from the terminal.
                    self.processes.append(
                        subprocess.Popen(
                            command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
                        )
                    )
                ours.send((kind, rank, logging.getLogger("braid").getEffectiveLevel()))
                self._lines.append((ours, deque(), threading.Lock()))
                threading.Thread(target=self._listen, args=(rank,), name=f"braid-rank-{rank}", daemon=True).start()
        except BaseException:
            self.close()
            raise

    def _post(self, rank: int, method: str, arguments: tuple[Any, ...]) -> Future[Any]:
        (connection, calls, lock), call = self._lines[rank], Future[Any]()
        with lock, contextlib.suppress(OSError):  # `_listen` reports a broken line
            calls.append(call)
            connection.send((method, arguments))
        return call

    def _listen(self, rank: int) -> None:
        connection, calls, lock = self._lines[rank]
        try:
            while not isinstance(result := connection.recv(), Exception):
                calls.popleft().set_result(result)
            time.sleep(_GRACE_SECONDS)
            self._report(rank, result)
        except (EOFError, OSError):
            process = self.processes[rank]
            status = process.wait()
            cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            self._fail(EngineError(f"rank {rank} (process {process.pid}) {cause}, so all ranks were stopped"))
        with lock:
            connection.close()

    def _end(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def _file_store(path: str) -> Any:
    from braid.runtime.ranks.collectives import dist

    return dist.FileStore(path)


def _serve(descriptor: int) -> None:
    connection, calls = Connection(descriptor), SimpleQueue[Any]()

    def listen() -> None:
        """Ends the process with its driver, even in the middle of a collective."""
        try:
            while True:
                calls.put(connection.recv())
        finally:
            os._exit(0)

    rank = settle_in(*connection.recv())
    threading.Thread(target=listen, daemon=True).start()
    while True:
        method, arguments = calls.get()
        try:
            result = getattr(rank, method)(*arguments)
        except Exception as error:
            result = BraidError(str(error)) if isinstance(error, BraidError) else error
        with contextlib.suppress(OSError):
            connection.send(result)
