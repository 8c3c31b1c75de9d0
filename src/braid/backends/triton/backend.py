import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from braid.backends import Setup
from braid.backends.reference import ReferenceBackend
from braid.backends.reference.ops import ReferenceOps
from braid.backends.reference.sample import adjusted, described
from braid.backends.trace import trace
from braid.backends.triton import kernels
from braid.backends.triton.cache import Cache, has_layout
from braid.backends.triton.host_experts import HostExperts
from braid.backends.triton.kernels.sample import choose
from braid.backends.triton.ops import TritonOps
from braid.backends.triton.steps import DeviceBatch, Steps
from braid.backends.triton.weights import encoding_of
from braid.checkpoint import Weight
from braid.core import system
from braid.core.batch import Batch, Rows, Unit
from braid.core.draw import Draw, Sample
from braid.core.stack import Stack
from braid.errors import BraidError
from braid.ops import Experts, ExpertWeights, Forward, Mlp, State

logger = logging.getLogger("braid")

_CAPTURABLE_REFERENCE_OPS = ("concat", "split", "add", "mul", "activation")  # they read nothing on the host


class TritonBackend(ReferenceBackend):
    ops: TritonOps
    ops_type = TritonOps
    default_device = "cpu" if kernels.IS_INTERPRETED else "cuda"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        device = self.ops.device
        if (device.type == "cpu") != kernels.IS_INTERPRETED:
            raise BraidError("the triton backend runs on cuda, or else on the cpu under TRITON_INTERPRET=1")
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            raise BraidError(f"the triton backend needs compute capability 8.0, which {device} lacks")
        self.description = f"triton ({torch.cuda.get_device_name(device) if device.type == 'cuda' else 'interpreted'})"
        self.ops.state_cache = self._states = Cache(setup.cache, device)
        self._host: HostExperts | None = None
        self._host_weights: set[Weight] = set()

    def keep_on_host(self, weights: Sequence[Weight], mapped: bool | None) -> None:
        assert isinstance(weights, ExpertWeights)
        self.ops.host_experts = self._host = HostExperts(self._setup.num_threads)
        self._host_weights, size = set(weights), sum(map(self._host.backend.weight_bytes, weights))
        if mapped or (mapped is None and size > 0.9 * system.available_memory()):
            logger.warning("%s of experts stay memory-mapped; this is slower", system.format_bytes(size))
            self._host.backend.keep_mapped(weights)

    def weight_bytes(self, weight: Weight) -> int:
        if weight in self._host_weights:
            return 0
        return weight.num_rows * encoding_of(weight.format, weight.num_columns).row_bytes

    def loaded_bytes(self) -> int:
        return sum(each.data.nbytes for each in list(self.ops.matrices.values()))

    def unit_bytes(self, state: State) -> int:
        return self._states.unit_bytes(state) if has_layout(state) else super().unit_bytes(state)

    def allocate(self, states: Sequence[State], counts: Sequence[int]) -> None:
        self._states.allocate([state for state in states if has_layout(state)], counts)
        super().allocate([state for state in states if not has_layout(state)], counts)

    def discard(self, kind: Unit, unit: int) -> None:
        self._states.discard(kind, unit)

    def compile(self, forward: Forward[Tensor]) -> Callable[[Batch], Tensor]:
        ops = self.ops

        def run(batch: Batch, on_device: DeviceBatch) -> Tensor:
            ops.step = on_device
            return forward(ops, batch)

        steps = Steps(run, self._states, ops.device)
        loaded = self._loaded(steps)
        steps.graph_rows = self._graph_rows(forward)
        return loaded

    def _graph_rows(self, forward: Forward[Any]) -> Rows | None:
        """Returns the rows of a pass's result, or None if the host takes part in the pass, which rules a graph out."""
        if self._setup.is_eager or self._setup.peers or self._host or self.ops.fallbacks:
            return None
        traced = trace(forward)
        for call in traced.calls:
            is_inherited = getattr(type(self.ops), call.op, None) is getattr(ReferenceOps, call.op, False)
            if is_inherited and call.op not in _CAPTURABLE_REFERENCE_OPS:
                logger.warning("the op %s has no GPU kernel, so it runs in plain PyTorch and without graphs", call.op)
                return None
        return traced.result.rows

    def replace_experts(self, experts: Experts, mlps: Stack[Mlp]) -> None:
        if self._host:
            return self._host.backend.replace_experts(experts, mlps)
        self.ops.stacks.pop(experts, None)
        for gone in set(experts.mlps) - set(mlps):
            for layer in (gone.gate, gone.up, gone.down):
                self.ops.matrices.pop((layer.weight, layer.bias), None)
        experts.mlps = mlps

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[Sample]:
        with self._running():
            scores = logits
            for row, draw in enumerate(draws):
                if draw.biases or draw.repeated or draw.penalties or draw.allowed:
                    scores = logits.clone() if scores is logits else scores
                    scores[row] = adjusted(logits[row], draw)
            settings = [(*draw[:4], draw.key & 0xFFFFFFFF, draw.key >> 32) for draw in draws]
            tokens, width = logits.new_empty(len(draws), dtype=torch.int32), logits.shape[1]
            inputs = scores, torch.tensor(settings, dtype=torch.float64, device=logits.device), tokens
            kernels.launch(choose, (len(draws),), *inputs, width, min(kernels.padded(width), 8192), num_warps=16)
            return [described(logits[row], token, draws[row]) for row, token in enumerate(tokens.tolist())]
