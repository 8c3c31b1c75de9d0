import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from braid.backends import Setup
from braid.backends.reference import ReferenceBackend
from braid.backends.reference.sample import adjusted, described
from braid.backends.triton import kernels
from braid.backends.triton.cache import Cache
from braid.backends.triton.host_experts import HostExperts
from braid.backends.triton.kernels.sample import choose
from braid.backends.triton.ops import TritonOps
from braid.backends.triton.steps import Steps
from braid.backends.triton.weights import encoding_of
from braid.checkpoint import Weight
from braid.core import system
from braid.core.batch import Batch, Unit
from braid.core.draw import Draw, Sample
from braid.errors import BraidError
from braid.ops import Experts, Forward, Mlp, State

logger = logging.getLogger("braid")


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
        return self._states.unit_bytes(state)

    def allocate(self, states: Sequence[State], counts: Sequence[int]) -> None:
        self._states.allocate(states, counts)

    def discard(self, kind: Unit, unit: int) -> None:
        self._states.discard(kind, unit)

    def compile(self, forward: Forward[Tensor]) -> Callable[[Batch], Tensor]:
        # The host takes part in a step with other ranks, or with experts of its own.
        uses_graphs = not (self._setup.is_eager or self._setup.peers or self._host)
        run: Any = partial(forward, self.ops)
        return self._loaded(Steps(run, self._states, self.ops.device, uses_graphs))

    def replace_experts(self, experts: Experts, mlps: Sequence[Mlp]) -> None:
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
