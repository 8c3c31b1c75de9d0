"""A worker in a process of its own. Its driver calls these methods, with plain data."""

from dataclasses import replace

import numpy as np

from braid.checkpoint import locate
from braid.config.options import Options
from braid.core import system
from braid.core.batch import Batch, Unit
from braid.core.draw import Draw, Sample
from braid.core.system import Memory
from braid.models import open_checkpoint
from braid.ops.placement import Numbers
from braid.ops.sharding import RankLayout
from braid.runtime.ranks.balancer import Loads
from braid.runtime.ranks.group import Seat
from braid.runtime.worker import Needs, Worker


class Rank:
    def open(self, model: str, options: Options, layout: RankLayout, seat: Seat) -> tuple[Needs, Memory]:
        from braid.runtime.ranks.collectives import TorchPeers

        num_threads = options.num_threads or system.take_share(seat.local_rank, seat.local_size)
        if options.device == "cuda":
            options = replace(options, device=f"cuda:{seat.gpu}")
        checkpoint = open_checkpoint(locate(model, options.revision), options.hf_overrides)
        peers = TorchPeers(layout, seat.open_store(), seat.address, options.device)
        self._worker = Worker(checkpoint, options, layout, num_threads, peers)
        decoder, reports = self._worker.model, options.enable_eplb and layout.tensor_rank == 0
        self._mixtures = {number: each for number, each in decoder.mixtures.items() if number in decoder.own}
        self._reported: dict[int, Numbers] = {number: np.zeros(1, np.int64) for number in self._mixtures if reports}
        memory = self._worker.backend.memory()
        return self._worker.needs(), memory._replace(name=f"{seat.host} {memory.name}")

    def load(self, unit_counts: list[int], map_experts: bool, num_shown: int) -> None:
        self._worker.load(unit_counts, map_experts, num_shown)

    def step(self, batch: Batch, draws: list[Draw]) -> tuple[list[Sample], Loads]:
        samples, loads = self._worker.execute(batch, draws), {}
        for number, before in self._reported.items():
            placement = self._mixtures[number].placement
            assert placement
            self._reported[number] = total = np.concatenate([placement.expert_tokens, placement.rank_tokens])
            loads[number] = total - before
        return samples, loads

    def draft(self, stage: int, batch: Batch, draws: list[Draw]) -> list[Sample]:
        return self._worker.draft(stage, batch, draws)

    def discard(self, units: list[tuple[Unit, int]]) -> None:
        self._worker.discard(units)

    def place_experts(self, layer: int, experts: Numbers) -> None:
        mixture = self._mixtures[layer]
        assert mixture.placement
        mixture.placement.experts = experts
        self._worker.backend.replace_experts(mixture.experts, mixture.placed(mixture.placement))
