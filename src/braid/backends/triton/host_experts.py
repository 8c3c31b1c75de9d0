"""Experts that stay in the host's memory, and run on the native kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from braid.backends.base import Setup
from braid.backends.native import NativeBackend
from braid.core.batch import Batch, Rows
from braid.ops import Experts, Ops


class HostExperts:
    """Stands in for the op `experts`.

    Each layer's experts are a native pass of their own, whose inputs are copied in.
    """

    def __init__(self, num_threads: int) -> None:
        self.backend = NativeBackend(Setup(num_threads=num_threads))
        self._passes: dict[Experts, Callable[[Batch], Any]] = {}
        self._no_tokens = Batch.empty()

    def __call__(self, x: Tensor, routing: Tensor, experts: Experts) -> Tensor:
        if experts not in self._passes:
            self._passes[experts] = self._compile(experts, x.shape[1], routing.shape[1])
        inputs = {"x": x.cpu().numpy(), "routing": routing.cpu().numpy()}
        result = self._passes[experts](replace(self._no_tokens, inputs=inputs))
        return torch.from_numpy(self.backend.to_numpy(result)).to(x.device)

    def _compile(self, experts: Experts, width: int, routing_width: int) -> Callable[[Batch], Any]:
        def forward(ops: Ops[Any], batch: Batch) -> Any:
            x = ops.input("x", width, Rows.OTHER, batch)
            routing = ops.input("routing", routing_width, Rows.OTHER, batch)
            return ops.experts(x, routing, experts)

        return self.backend.compile(forward)
