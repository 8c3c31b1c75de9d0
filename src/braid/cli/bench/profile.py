"""Where a workload's time goes."""

import random
import time
from typing import Any

from braid.backends.native import NativeBackend
from braid.cli.bench.workloads import Workload
from braid.errors import BraidError
from braid.frontend.llm import LLM
from braid.runtime.worker import Worker


def profile(llm: LLM, work: Workload, vocab_size: int, rng: random.Random) -> list[dict[str, Any]]:
    """One row for each kind of op, from the dearest. A decode's prompts are left out."""
    requests = [llm._reader.request(*each) for each in work.requests(vocab_size, rng)]
    with llm._dispatcher.running(requests), llm._dispatcher.ledger() as ledger:
        worker = getattr(ledger.engine, "executor", None)
        if not isinstance(worker, Worker) or not isinstance(backend := worker.backend, NativeBackend):
            raise BraidError("--profile needs the native backend, on one rank")
        while work.decode and not all(request.has_news for request in requests):
            ledger.step()
        backend.take_profile()
        began = time.perf_counter()
        while not all(request.finished for request in requests):
            ledger.step()
        whole, totals = time.perf_counter() - began, backend.take_profile()
    totals["sampling and Python"][0] = whole - sum(each[0] for each in totals.values())
    return [
        {"op": name, "seconds": seconds, "share": seconds / whole, "bytes": size, "operations": operations}
        for name, (seconds, size, operations) in sorted(totals.items(), key=lambda item: -item[1][0])
    ]


def profile_rows(ops: list[dict[str, Any]]) -> list[list[str]]:
    def rate(op: dict[str, Any], key: str) -> str:
        return f"{op[key] / op['seconds'] / 1e9:.1f}" if op[key] else ""

    cells = [
        [op["op"], f"{1000 * op['seconds']:.1f}", f"{op['share']:.1%}", rate(op, "bytes"), rate(op, "operations")]
        for op in ops
    ]
    return [["op", "ms", "share", "GB/s", "GOP/s"], *cells]
