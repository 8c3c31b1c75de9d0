from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from braid import system
from braid.backends.native.cache import Cache
from braid.backends.native.kernels import load_kernels
from braid.backends.native.parameters import Parameters
from braid.backends.native.recorder import Recorder
from braid.batch import PAGE_TOKENS, STRIP_TOKENS, Batch, CacheSpec, Unit
from braid.checkpoint import Weight
from braid.ops import Forward, State
from braid.sampling import Draw, Logprobs, Sample


class NativeBackend:
    def __init__(self, num_threads: int, cache: CacheSpec) -> None:
        instruction_set, self._kernels = load_kernels()
        assert self._kernels.PAGE_TOKENS == PAGE_TOKENS and self._kernels.STRIP_TOKENS == STRIP_TOKENS
        self.description = f"native ({instruction_set}, {num_threads} thread{'s' * (num_threads > 1)})"
        placement = system.place_threads(num_threads)
        self._workspace = self._kernels.Workspace(num_threads, placement.cpus)
        self._parameters = Parameters(self._kernels, num_threads, placement.nodes)
        self._cache = Cache(self._kernels, cache)
        self._programs: list[tuple[Any, list[str]]] = []  # with the names of their ops

    def weight_bytes(self, weight: Weight) -> int:
        self._parameters.check_format(weight)
        return weight.num_bytes

    def keep_mapped(self, weights: Sequence[Weight]) -> int:
        viewable = [weight for weight in weights if weight.view]
        self._parameters.mapped.update(viewable)
        # Zeros and block scales are unpacked into memory, and take up to a sixteenth.
        return sum(weight.num_bytes - weight.num_bytes // 16 * bool(weight.format.scale) for weight in viewable)

    def unit_bytes(self, state: State) -> int:
        return int(self._cache.shape_of(state).num_bytes())

    def allocate(self, states: Sequence[State], counts: Sequence[int]) -> None:
        self._cache.allocate(states, counts)

    def discard(self, kind: Unit, unit: int) -> None:
        self._cache.pools[kind].discard(unit)

    def compile(self, forward: Forward[Any]) -> Callable[[Batch], Any]:
        recorder = Recorder(self._kernels, self._parameters, self._cache)
        program, result = recorder.finish(forward(recorder, Batch.empty()))
        self._parameters.read_weights()
        names = ["draft head"] * len(recorder.op_names) if self._programs else [*recorder.op_names[:-1], "output head"]
        self._programs.append((program, names))
        workspace = self._workspace

        def replay(batch: Batch) -> Any:
            program.replay(workspace, batch)
            return result

        return replay

    def take_profile(self) -> dict[str, NDArray[np.float64]]:
        """[seconds, bytes, operations] of each kind of op since the last call. The first call starts the counting."""
        totals: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(3))
        for program, names in self._programs:
            for name, figures in zip(names, program.take_profile(), strict=False):
                totals[name] += figures
        return totals

    def sample(self, logits: Any, draws: list[Draw]) -> list[Sample]:
        return [
            Sample(token, Logprobs(logprob, rank, np.frombuffer(tokens, np.int32), np.frombuffer(values, np.float32)))
            if rank
            else Sample(token)
            for token, logprob, rank, tokens, values in self._kernels.sample(self._workspace, logits, draws)
        ]
