from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from braid.backends import Setup
from braid.backends.native.cache import Cache
from braid.backends.native.kernels import load_kernels
from braid.backends.native.parameters import Parameters
from braid.backends.native.recorder import Recorder
from braid.backends.native.replay import Pass
from braid.checkpoint import Weight
from braid.core import system
from braid.core.batch import PAGE_TOKENS, STRIP_TOKENS, Batch, Unit
from braid.core.draw import Draw, Logprobs, Sample
from braid.errors import BraidError
from braid.ops import Experts, Forward, Mlp, State


class NativeBackend:
    def __init__(self, setup: Setup) -> None:
        if setup.device not in ("cpu", "auto"):
            raise BraidError(f"the native backend runs on the cpu, not on {setup.device}")
        num_threads = setup.num_threads
        instruction_set, self._kernels = load_kernels()
        assert self._kernels.PAGE_TOKENS == PAGE_TOKENS and self._kernels.STRIP_TOKENS == STRIP_TOKENS
        self.description = f"native ({instruction_set}, {num_threads} thread{'s' * (num_threads > 1)})"
        placement = system.place_threads(num_threads)
        self._workspace = self._kernels.Workspace(num_threads, placement.cpus)
        self._parameters = Parameters(self._kernels, num_threads, placement.nodes)
        self._cache = Cache(self._kernels, setup.cache)
        self._peers, self._passes = setup.peers, list[Pass]()

    def memory(self) -> system.Memory:
        return system.host_memory()

    def keep_on_host(self, weights: Sequence[Weight], mapped: bool | None) -> None:
        """They all are."""

    def weight_bytes(self, weight: Weight) -> int:
        self._parameters.check_format(weight)
        return weight.num_bytes

    def loaded_bytes(self) -> int:
        return self._parameters.loaded_bytes

    def mappable_bytes(self, weight: Weight) -> int:
        """Zeros and block scales are unpacked into memory, and take up to a sixteenth."""
        return weight.num_bytes - weight.num_bytes // 16 * bool(weight.format.scale) if weight.view else 0

    def keep_mapped(self, weights: Sequence[Weight]) -> None:
        self._parameters.mapped.update(weights)

    def unit_bytes(self, state: State) -> int:
        return int(self._cache.shape_of(state).num_bytes())

    def allocate(self, states: Sequence[State], counts: Sequence[int]) -> None:
        self._cache.allocate(states, counts)

    def discard(self, kind: Unit, unit: int) -> None:
        if kind in self._cache.pools:  # a stage may have no layer of this kind
            self._cache.pools[kind].discard(unit)

    def compile(self, forward: Forward[Any]) -> Callable[[Batch], Any]:
        recorder = Recorder(self._kernels, self._parameters, self._cache, self._peers)
        result = forward(recorder, Batch.empty())
        self._passes.append(Pass(self._kernels, self._workspace, recorder.calls, result))
        recorder.calls.clear()  # or they would keep experts that have been replaced
        self._parameters.read_weights()
        return self._passes[-1]

    def replace_experts(self, experts: Experts, mlps: Sequence[Mlp]) -> None:
        for gone in set(experts.mlps) - set(mlps):
            self._parameters.forget(gone)
        experts.mlps = mlps
        parameters = [self._parameters.mlp(mlp) for mlp in mlps]
        for each in self._passes:
            each.replace_parameters(experts, parameters)
        self._parameters.read_weights()

    def take_profile(self) -> dict[str, NDArray[np.float64]]:
        """[seconds, bytes, operations] of each kind of op since the last call. The first call starts the counting."""
        totals: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(3))
        for number, each in enumerate(self._passes):
            names = ["draft head"] * len(each.names) if number else [*each.names[:-1], "output head"]
            for name, figures in zip(names, each.take_profile(), strict=False):
                totals[name] += figures
        return totals

    def to_numpy(self, tensor: Any) -> NDArray[np.float32]:
        return np.asarray(tensor.read())

    def sample(self, logits: Any, draws: list[Draw]) -> list[Sample]:
        return [
            Sample(token, Logprobs(logprob, rank, np.frombuffer(tokens, np.int32), np.frombuffer(values, np.float32)))
            if rank
            else Sample(token)
            for token, logprob, rank, tokens, values in self._kernels.sample(self._workspace, logits, draws)
        ]
