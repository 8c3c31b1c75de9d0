"""Which rank holds which of a layer's experts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from braid.ops.sharding import LayoutError, RankLayout, divide

Numbers = NDArray[np.int64]

_TOLERANCE = 1.03  # a rank this much above the mean is not worth a move


class ExpertPlacement:
    """A *slot* holds one copy of an expert. All ranks that share the layer keep the same table of them. Besides its
    slots, each rank has the shared expert, if there is one."""

    def __init__(self, num_experts: int, layout: RankLayout) -> None:
        self.num_experts, self.tensor_size = num_experts, layout.tensor_size
        self.spans_replicas = layout.spans_replicas
        self.num_ranks = layout.tensor_size * (layout.data_size if self.spans_replicas else 1)
        self.rank = layout.tensor_rank + layout.replica * layout.tensor_size * self.spans_replicas
        if num_experts < self.num_ranks:
            raise LayoutError(f"{num_experts} experts cannot be dealt out among {self.num_ranks} ranks")
        self.experts: Numbers = np.arange(num_experts + layout.num_redundant_experts) % num_experts  # by slot
        self._sizes = np.array([len(part) for part in divide(len(self.experts), self.num_ranks)])
        self._starts = np.cumsum(self._sizes) - self._sizes
        self.owners: Numbers = np.repeat(np.arange(self.num_ranks), self._sizes)  # by slot
        # The tokens that this replica has sent.
        self.expert_tokens: Numbers = np.zeros(num_experts, np.int64)
        self.rank_tokens: Numbers = np.zeros(self.num_ranks, np.int64)

    @property
    def own_experts(self) -> list[int]:
        return self.experts_of(self.rank)

    def experts_of(self, rank: int) -> list[int]:
        return list(self.experts[self.owners == rank].tolist())

    def assign(self, chosen: Numbers) -> tuple[Numbers, Numbers]:
        """For each of a flat list of choices, the rank that computes it and its number there. An expert's copies take
        turns, as do the replica's own ranks for the shared expert. Ranks with the same choices thus agree."""
        order, counts = np.argsort(chosen, kind="stable"), np.bincount(chosen, minlength=self.num_experts + 1)
        turns = np.empty_like(chosen)
        turns[order] = np.arange(len(chosen)) - np.repeat(np.cumsum(counts) - counts, counts)
        ranks = self.rank - self.rank % self.tensor_size + turns % self.tensor_size
        numbers, is_routed = self._sizes[ranks], chosen < self.num_experts
        routed, copies = chosen[is_routed], np.bincount(self.experts)
        copy = (self.expert_tokens[routed] + turns[is_routed]) % copies[routed]
        slots = np.argsort(self.experts, kind="stable")[(np.cumsum(copies) - copies)[routed] + copy]
        ranks[is_routed] = owners = self.owners[slots]
        numbers[is_routed] = slots - self._starts[owners]
        self.expert_tokens += counts[: self.num_experts]
        self.rank_tokens += np.bincount(owners, minlength=self.num_ranks)
        return ranks, numbers


def rebalance(experts: Numbers, owners: Numbers, loads: Numbers) -> Numbers:
    """A new expert for each slot, so that ranks get about equal shares of these loads. It starts from the present
    table, since every change makes a rank read an expert."""
    best, num_ranks, num_spare = experts, int(owners[-1]) + 1, len(experts) - len(loads)
    limit, peak = _TOLERANCE * loads.sum() / num_ranks, _rank_loads(experts, owners, loads).max()
    # More copies of a hot expert need not pack better: two fit two ranks, and three do not.
    for num_hot in range(num_spare, max(num_spare - num_ranks, -1), -1):
        if peak <= limit:
            break
        copies = np.ones(len(loads), np.int64)
        for _ in range(num_hot):
            copies[np.argmax(loads / copies)] += 1
        copies[loads.argmin()] += num_spare - num_hot
        table = _pack(experts, owners, loads, copies, limit)
        if (new_peak := _rank_loads(table, owners, loads).max()) <= max(limit, peak / _TOLERANCE):
            best, peak = table, new_peak
    return best


def _rank_loads(experts: Numbers, owners: Numbers, loads: Numbers) -> NDArray[Any]:
    return np.bincount(owners, loads[experts] / np.bincount(experts)[experts])


def _pack(experts: Numbers, owners: Numbers, loads: Numbers, copies: Numbers, limit: float) -> Numbers:
    """New copies go, heaviest first, to the lightest rank with room. Swaps then bring the busiest rank down."""
    table, shares, missing = experts.copy(), loads / copies, copies - np.bincount(experts)
    for expert in np.flatnonzero(missing < 0):
        table[np.flatnonzero(table == expert)[missing[expert] :]] = -1
    totals: NDArray[Any] = np.bincount(owners, np.where(table < 0, 0, shares[table]))
    for expert in sorted(np.repeat(np.arange(len(loads)), np.maximum(missing, 0)), key=lambda each: -shares[each]):
        slot = min(np.flatnonzero(table < 0), key=lambda each: totals[owners[each]])
        table[slot] = expert
        totals[owners[slot]] += shares[expert]
    while (totals := _rank_loads(table, owners, loads)).max() > limit:
        slots = np.flatnonzero(owners == totals.argmax())
        moved = shares[table[slots], None] - shares[table]
        peaks = np.maximum(totals.max() - moved, totals[owners] + moved)
        if peaks.min() > 0.999 * totals.max():
            break
        given, taken = np.unravel_index(peaks.argmin(), peaks.shape)
        table[[slots[given], taken]] = table[[taken, slots[given]]]
    return table
