"""Keeps the ranks that share experts equally busy."""

import threading
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from braid.config.eplb import EplbConfig
from braid.config.outputs import Metric
from braid.ops.placement import ExpertPlacement, Numbers, rebalance
from braid.ops.sharding import RankLayout, divide
from braid.runtime.ranks.group import Ranks

# By layer, the tokens that one replica has sent in one step to each expert, and then to each rank.
Loads = Mapping[int, Numbers]

_NAMES = {"expert": "expert_tokens", "rank": "expert_rank_tokens"}
_MARKS = 64  # in a window, which thus moves in jumps of this share of its length


class Balancer:
    """Counts the tokens of all replicas, and keeps the placements that the ranks follow."""

    def __init__(
        self,
        ranks: Ranks,
        layout: RankLayout,
        depth: int,
        placements: Mapping[int, ExpertPlacement],
        config: EplbConfig,
    ) -> None:
        """The placements are by layer, of a model with `depth` layers."""
        stages = [stage for stage, own in enumerate(divide(depth, layout.pipeline_size)) for _ in own]
        layers = {number: (stages[number], placement) for number, placement in placements.items()}
        self._ranks, self._layout, self._layers, self._config = ranks, layout, layers, config
        self._totals = {
            number: np.zeros(placement.num_experts + placement.num_ranks, np.int64)
            for number, (_, placement) in layers.items()
        }
        self._marks = deque([(0, self._snapshot())])  # steps, with the totals after them
        self._due: deque[int] = deque()
        self._num_steps = self._num_moves = 0
        self._lock = threading.Lock()

    def _snapshot(self) -> dict[int, Numbers]:
        return {number: total.copy() for number, total in self._totals.items()}

    def _recent(self, number: int) -> list[Numbers]:
        """Within the window, the load of a layer's experts and that of its ranks."""
        return np.split(self._totals[number] - self._marks[0][1][number], [self._layers[number][1].num_experts])

    def record(self, loads: Iterable[Loads]) -> None:
        with self._lock:
            for each in loads:
                for number, counts in each.items():
                    self._totals[number] += counts

    def step(self) -> None:
        """Comes after all replicas have taken a step. It moves one layer's experts at most, to keep pauses short."""
        with self._lock:
            self._num_steps += 1
            if self._num_steps % self._config.step_interval == 0 and not self._due:
                self._due.extend(self._layers)
            while self._due and not self._move(self._due.popleft()):
                pass
            if self._num_steps % -(-self._config.window_size // _MARKS) == 0:
                self._marks.append((self._num_steps, self._snapshot()))
            while len(self._marks) > 1 and self._num_steps - self._marks[1][0] >= self._config.window_size:
                self._marks.popleft()

    def _move(self, number: int) -> bool:
        stage, placement = self._layers[number]
        before = placement.experts
        placement.experts = rebalance(before, placement.owners, self._recent(number)[0])
        if num_moves := int((placement.experts != before).sum()):
            self._num_moves += num_moves
            for rank in self._layout.expert_ranks(stage):
                self._ranks.call(rank, "place_experts", number, placement.experts)
        return num_moves > 0

    def dump(self) -> dict[str, Any]:
        with self._lock:
            layers = [
                {
                    "layer": number,
                    "expert_tokens": self._recent(number)[0].tolist(),
                    "rank_tokens": self._recent(number)[1].tolist(),
                    "ranks": self._layout.expert_ranks(stage),
                    "experts_by_rank": [
                        placement.experts[placement.owners == rank].tolist() for rank in range(placement.num_ranks)
                    ],
                }
                for number, (stage, placement) in self._layers.items()
            ]
            return {"num_steps": self._num_steps - self._marks[0][0], "num_moves": self._num_moves, "layers": layers}

    def metrics(self) -> list[Metric]:
        with self._lock:
            totals, recent = self._snapshot(), [self._recent(number)[1] for number in self._layers]
        busiest, mean = sum(int(each.max()) for each in recent), sum(float(each.mean()) for each in recent)
        metrics = [
            Metric("braid:expert_imbalance", busiest / mean if mean else 1.0),
            Metric("braid:expert_moves", self._num_moves),
        ]
        for number, (stage, placement) in self._layers.items():
            names = [("expert", expert) for expert in range(placement.num_experts)]
            names += [("rank", rank) for rank in self._layout.expert_ranks(stage)]
            metrics += [
                Metric(f"braid:{_NAMES[label]}", count, {"layer": str(number), label: str(value)})
                for (label, value), count in zip(names, totals[number].tolist(), strict=True)
            ]
        return metrics
