import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from braid.backends.reference.ops import ReferenceOps
from braid.backends.reference.sample import sample_row
from braid.batch import PAGE_TOKENS, Batch, CacheSpec, Unit
from braid.checkpoint import Weight
from braid.errors import BraidError
from braid.ops import Collectives, Conv, Experts, Forward, Hidden, KVState, Mlp, State
from braid.sampling import Draw, Sample


def _unit_shape(state: State, max_drafts: int) -> tuple[int, ...]:
    """A slot's log is the whole state after each draft: plain, and large."""
    if isinstance(state, KVState):
        return PAGE_TOKENS, state.num_heads, state.key_width + state.value_width
    if isinstance(state, Hidden):
        return state.depth, state.width
    if isinstance(state, Conv):
        return 1 + max_drafts, state.weight.num_columns - 1, state.weight.num_rows
    return 1 + max_drafts, state.num_value_heads, state.key_width, state.value_width


class ReferenceBackend:
    def __init__(
        self, device: str, num_threads: int, cache: CacheSpec, peers: Collectives[Tensor] | None = None
    ) -> None:
        try:
            torch.empty(1, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise BraidError(f"the device {device} is not usable: {str(error).splitlines()[0]}") from None
        self.description = f"reference ({device})"
        self.ops = ReferenceOps(torch.device(device), cache.type, peers)
        self._num_threads, self._cache = num_threads, cache

    def weight_bytes(self, weight: Weight) -> int:
        return 4 * weight.num_rows * weight.num_columns

    def mappable_bytes(self, weight: Weight) -> int:
        return 0

    def keep_mapped(self, weights: Sequence[Weight]) -> None:
        """It maps none."""

    def unit_bytes(self, state: State) -> int:
        return 4 * math.prod(_unit_shape(state, self._cache.max_drafts))

    def allocate(self, states: Sequence[State], counts: Sequence[int]) -> None:
        for state in states:
            shape = (counts[state.unit], *_unit_shape(state, self._cache.max_drafts))
            self.ops.cache[state] = torch.empty(shape, dtype=torch.float32, device=self.ops.device)
            if isinstance(state, Hidden):
                self.ops.hidden_rows = self.ops.cache[state].new_empty(self._cache.num_hidden_rows, state.width)

    def discard(self, kind: Unit, unit: int) -> None:
        """A tensor cannot give back a part of itself, so here each pool may come to take the whole budget."""

    def compile(self, forward: Forward[Tensor]) -> Callable[[Batch], Tensor]:
        def run(batch: Batch) -> Tensor:
            with self._running():
                return forward(self.ops, batch)

        run(Batch.empty())  # loads the weights
        return run

    def replace_experts(self, experts: Experts, mlps: Sequence[Mlp]) -> None:
        for gone in set(experts.mlps) - set(mlps):
            for layer in (gone.gate, gone.up, gone.down):
                self.ops.weights.pop(layer.weight, None)
        experts.mlps = mlps

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[Sample]:
        with self._running():
            return [sample_row(row, draw) for row, draw in zip(logits.cpu(), draws, strict=True)]

    @contextmanager
    def _running(self) -> Iterator[None]:
        """PyTorch's thread count belongs to the process, so it is put back."""
        before = torch.get_num_threads()
        torch.set_num_threads(self._num_threads)
        try:
            with torch.no_grad():
                yield
        finally:
            torch.set_num_threads(before)
