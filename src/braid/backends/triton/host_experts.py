"""Experts that stay in the host's memory, on the native kernels."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from braid.backends import Setup
from braid.backends.native import NativeBackend
from braid.core.batch import Batch
from braid.ops import Experts


class _Inbox(deque[Tensor]):
    """Hands the native backend its inputs, as an earlier stage would."""

    def receive(self, batch: Batch, width: int) -> Tensor:
        return self.popleft()


class HostExperts:
    def __init__(self, num_threads: int) -> None:
        inbox: Any = _Inbox()
        self._inbox = inbox
        self.backend = NativeBackend(Setup(num_threads=num_threads, peers=inbox))
        self._passes: dict[Experts, Callable[[Batch], Any]] = {}
        self._no_batch = Batch.empty()

    def __call__(self, x: Tensor, routing: Tensor, experts: Experts) -> Tensor:
        if experts not in self._passes:
            self._passes[experts] = self.backend.compile(
                lambda ops, batch: ops.experts(
                    ops.receive(batch, x.shape[1]), ops.receive(batch, routing.shape[1]), experts
                )
            )
        self._inbox.clear()
        self._inbox += [x.cpu(), routing.cpu()]
        return torch.from_numpy(self._passes[experts](self._no_batch).read()).to(x.device)
