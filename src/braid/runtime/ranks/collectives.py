"""A rank's collectives, on torch.distributed: gloo between processors and NCCL between GPUs.

No sum is left to the library, whose order of adding depends on where a number lies in its message. A request's logits
would then depend on its neighbours.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

from braid.core.batch import Batch
from braid.ops.placement import ExpertPlacement
from braid.ops.sharding import RankLayout, divide

# A stage may wait for as long as its caller pauses. It is the launcher that notices a dead rank.
_PATIENCE = timedelta(days=20)
dist: Any = torch.distributed  # which declares no types
_LARGE = 2**16  # numbers, from which a sum is bound by bandwidth and not by latency


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Gloo's thread spins on a lock that the computing thread may hold. If it took that thread's core whenever it woke,
    a small collective would be several times as slow. Threads inherit the policy that prevents this."""
    is_changed = False
    with suppress(OSError, AttributeError):  # Linux only
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class _Group:
    """Stands apart from the process's default group, which belongs to the user."""

    def __init__(self, store: Any, ranks: Sequence[int], rank: int, address: str, device: torch.device) -> None:
        self.rank, self.size = ranks.index(rank), len(ranks)
        store = dist.PrefixStore(f"{list(ranks)}", store)
        if device.type == "cuda":
            self.library = dist.ProcessGroupNCCL(store, self.rank, self.size, _PATIENCE)
        else:
            gloo = dist.ProcessGroupGloo
            options = gloo._Options()
            options._timeout, options._threads = _PATIENCE, 1
            with _starting_patient_threads():
                options._devices = [gloo.create_device(hostname=address)]
                self.library = gloo(store, self.rank, self.size, options)

    def exchange(self, rows: Tensor, num_sent: Sequence[int], num_received: Sequence[int]) -> Tensor:
        """Consecutive rows go to each rank, and theirs come back in the order of the ranks."""
        received = rows.new_empty(sum(num_received), *rows.shape[1:])
        if rows.is_cuda:
            self.library.alltoall_base(received, rows.contiguous(), list(num_received), list(num_sent)).wait()
            return received
        # Gloo's own all-to-all passes through one more thread, which doubles the time of a small one.
        sources, targets = rows.contiguous().split(list(num_sent)), received.split(list(num_received))
        others = [rank for rank in range(self.size) if rank != self.rank]
        pending = [self.library.recv([targets[rank]], rank, 0) for rank in others if num_received[rank]]
        pending += [self.library.send([sources[rank]], rank, 0) for rank in others if num_sent[rank]]
        targets[self.rank].copy_(sources[self.rank])
        for each in pending:
            each.wait()
        return received

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        return self.exchange(torch.cat([rows] * self.size), [len(rows)] * self.size, counts)


class TorchPeers:
    def __init__(self, layout: RankLayout, store: Any, address: str, device_name: str) -> None:
        """All ranks connect at once. Each listens on its `address`."""
        device = torch.device("cpu" if device_name == "auto" else device_name)
        torch.set_num_threads(1)  # a backend that computes with PyTorch asks for more
        if device.type == "cuda":
            torch.cuda.set_device(device)

        def group(name: str, ranks: Sequence[int]) -> Any:
            own_store = dist.PrefixStore(name, store)
            return _Group(own_store, ranks, layout.rank, address, device) if len(ranks) > 1 else None

        self._store, self.device = store, device  # a store that is written in Python must be kept alive
        stage, experts = layout.ranks(layout.replica, layout.stage), layout.expert_ranks(layout.stage)
        spans_replicas = layout.spans_replicas
        self._stage: _Group = group("stage", stage)
        self._pipeline: _Group = group(
            "pipeline", [layout.ranks(layout.replica, each)[layout.tensor_rank] for each in range(layout.pipeline_size)]
        )
        self._replicas: _Group = group("replicas", experts[layout.tensor_rank :: len(stage)] * spans_replicas)
        self._experts: _Group = group("experts", experts) if spans_replicas and len(stage) > 1 else self._replicas
        self._order = torch.empty(0)  # of the choices that are with their experts, and the counts of their results
        self._num_back: list[int] = []
        self._num_here: list[int] = []

    def all_reduce(self, x: Tensor) -> Tensor:
        stage, values = self._stage, x.flatten()
        if not len(values):
            return x
        if stage.size == 2 or len(values) < _LARGE:
            return _sum_in_order(stage.gather(values, [len(values)] * stage.size).view(stage.size, *x.shape))
        counts = [len(part) for part in divide(len(values), stage.size)]
        terms = stage.exchange(values, counts, [counts[stage.rank]] * stage.size)
        return stage.gather(_sum_in_order(terms.view(stage.size, -1)), counts).view(x.shape)

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        if not len(x):
            return x.new_empty(0, sum(widths))
        counts = [len(x) * width for width in widths]
        return torch.cat([part.view(len(x), -1) for part in self._stage.gather(x.flatten(), counts).split(counts)], 1)

    def send(self, x: Tensor) -> None:
        if len(x):
            self._pipeline.library.send([x.contiguous()], self._pipeline.rank + 1, 0).wait()

    def receive(self, batch: Batch, width: int) -> Tensor:
        x = torch.empty(len(batch.token_ids), width, dtype=torch.float32, device=self.device)
        if len(x):
            self._pipeline.library.recv([x], self._pipeline.rank - 1, 0).wait()
        return x

    def dispatch(self, x: Tensor, routing: Tensor, placement: ExpertPlacement) -> tuple[Tensor, Tensor]:
        """A stage's ranks all have their replica's rows, so each sends only to its counterparts in other replicas."""
        top_k, stride = routing.shape[1] // 2, placement.tensor_size
        ranks, numbers = placement.assign(routing[:, :top_k].long().cpu().numpy().ravel())
        order = np.argsort(ranks, kind="stable")
        self._order = torch.from_numpy(order).to(x.device)
        self._num_back = np.bincount(ranks, minlength=placement.num_ranks).tolist()
        own, counts = (
            order[ranks[order] % stride == placement.rank % stride],
            self._num_back[placement.rank % stride :: stride],
        )
        rows = torch.cat([x[torch.from_numpy(own // top_k)], torch.from_numpy(numbers[own, None]).to(x)], 1)
        self._num_here = counts
        if placement.spans_replicas:
            ones = [1] * len(counts)
            self._num_here = self._replicas.exchange(torch.tensor(counts, device=x.device), ones, ones).tolist()
            rows = self._replicas.exchange(rows, counts, self._num_here)
        return rows[:, :-1].contiguous(), torch.cat([rows[:, -1:], torch.ones_like(rows[:, -1:])], 1)

    def combine(self, results: Tensor, routing: Tensor, placement: ExpertPlacement) -> Tensor:
        """Results come back one by one and are summed in routing order, so that no placement shows in the sum."""
        if not len(routing) and not placement.spans_replicas:
            return results
        parts = [part for part in results.split(self._num_here) for _ in range(placement.tensor_size)]
        group, top_k = self._experts if placement.spans_replicas else self._stage, routing.shape[1] // 2
        returned = group.exchange(torch.cat(parts), [len(part) for part in parts], self._num_back)
        terms = returned[self._order.argsort()].unflatten(0, (len(routing), top_k)) * routing[:, top_k:, None]
        return _sum_in_order(terms.transpose(0, 1))


def _sum_in_order(terms: Tensor) -> Tensor:
    total = terms[0].contiguous()
    for term in terms[1:]:
        total += term
    return total
