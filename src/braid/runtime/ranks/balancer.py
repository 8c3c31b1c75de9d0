"""Keeps the ranks that share experts equally busy."""

import threading
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from braid.config.eplb import EplbConfig
from braid.config.outputs import Metric
from braid.core.arithmetic import ceil_div
from braid.ops.placement import ExpertPlacement
from braid.ops.sharding import RankLayout, divide
from braid.runtime.ranks.group import Ranks
from braid.runtime.ranks.loads import ExpertLoad
from braid.runtime.ranks.rank import Rank
from braid.runtime.ranks.rebalance import rebalance

_MARKS_PER_WINDOW = 64  # the window moves in jumps from one mark to the next


class _Mark(NamedTuple):
    """The totals after a number of steps. The load within the window is what has been added since its oldest mark."""

    num_steps: int
    totals: dict[int, ExpertLoad]


class Balancer:
    """Counts the tokens of all replicas, and keeps the placements that the ranks follow. Any thread may call it."""

    def __init__(
        self,
        ranks: Ranks,
        layout: RankLayout,
        *,
        num_layers: int,
        placements: Mapping[int, ExpertPlacement],
        config: EplbConfig,
    ) -> None:
        """Takes the placements by layer, for those of the model's `num_layers` layers that have experts."""
        self._ranks = ranks
        self._placements = placements
        self._config = config
        self._holders: dict[int, list[int]] = {}  # by layer, the ranks that hold its experts
        for stage, layers in enumerate(divide(num_layers, layout.pipeline_size)):
            for layer in layers:
                self._holders[layer] = layout.expert_ranks(stage)
        self._totals = {layer: ExpertLoad.none(placement) for layer, placement in placements.items()}
        self._marks = deque([_Mark(num_steps=0, totals=dict(self._totals))])
        self._due_layers: deque[int] = deque()  # those that the current rebalancing has yet to look at
        self._num_steps = 0
        self._num_moves = 0
        self._lock = threading.Lock()

    def record(self, reports: Iterable[Mapping[int, ExpertLoad]]) -> None:
        """Adds the loads, by layer, that ranks have reported for one batch."""
        with self._lock:
            for loads in reports:
                for layer, load in loads.items():
                    self._totals[layer] += load

    def step(self) -> None:
        """Counts a step that all replicas have taken. It moves one layer's experts at most, to keep pauses short."""
        with self._lock:
            self._num_steps += 1
            if self._num_steps % self._config.step_interval == 0 and not self._due_layers:
                self._due_layers.extend(self._placements)
            while self._due_layers:
                num_moves = self._rebalance_layer(self._due_layers.popleft())
                if num_moves:
                    self._num_moves += num_moves
                    break
            self._advance_window()

    def dump(self) -> dict[str, Any]:
        """Returns the loads within the window, and where each expert is."""
        with self._lock:
            return {
                "num_steps": self._num_steps - self._marks[0].num_steps,
                "num_moves": self._num_moves,
                "layers": [self._dump_layer(layer) for layer in self._placements],
            }

    def metrics(self) -> list[Metric]:
        """Returns the imbalance within the window, and the moves and tokens since the start."""
        with self._lock:
            totals = dict(self._totals)
            recent = [self._recent_load(layer) for layer in self._placements]
        busiest = sum(int(load.rank_tokens.max()) for load in recent)
        mean = sum(float(load.rank_tokens.mean()) for load in recent)
        metrics = [
            Metric("braid:expert_imbalance", busiest / mean if mean else 1.0),
            Metric("braid:expert_moves", self._num_moves),
        ]
        for layer, total in totals.items():
            for expert, count in enumerate(total.expert_tokens.tolist()):
                metrics.append(Metric("braid:expert_tokens", count, {"layer": str(layer), "expert": str(expert)}))
            for rank, count in zip(self._holders[layer], total.rank_tokens.tolist(), strict=True):
                metrics.append(Metric("braid:expert_rank_tokens", count, {"layer": str(layer), "rank": str(rank)}))
        return metrics

    def _recent_load(self, layer: int) -> ExpertLoad:
        """Returns a layer's load within the window."""
        return self._totals[layer] - self._marks[0].totals[layer]

    def _advance_window(self) -> None:
        """Leaves a mark if one is due, and drops those that the window can do without."""
        window_size = self._config.window_size
        if self._num_steps % ceil_div(window_size, _MARKS_PER_WINDOW) == 0:
            self._marks.append(_Mark(self._num_steps, dict(self._totals)))
        while len(self._marks) > 1 and self._num_steps - self._marks[1].num_steps >= window_size:
            self._marks.popleft()

    def _rebalance_layer(self, layer: int) -> int:
        """Places a layer's experts by their recent load, and tells its ranks. Returns how many copies changed."""
        placement = self._placements[layer]
        before = placement.experts
        placement.experts = rebalance(before, placement.owners, self._recent_load(layer).expert_tokens)
        num_moves = int((placement.experts != before).sum())
        if num_moves:
            for rank in self._holders[layer]:
                self._ranks.call(rank, Rank.place_experts, layer, placement.experts)
        return num_moves

    def _dump_layer(self, layer: int) -> dict[str, Any]:
        placement = self._placements[layer]
        load = self._recent_load(layer)
        return {
            "layer": layer,
            "expert_tokens": load.expert_tokens.tolist(),
            "rank_tokens": load.rank_tokens.tolist(),
            "ranks": list(self._holders[layer]),
            "experts_by_rank": [placement.experts_of(rank) for rank in range(placement.num_ranks)],
        }
