"""From options to a loaded engine whose cache and context fit this machine."""

import importlib.util
import logging
import os
from dataclasses import dataclass, replace

from braid.backends import choose_backend, warn_about_gpu
from braid.cache import CacheManager
from braid.checkpoint import Checkpoint, locate
from braid.config.options import Options
from braid.core import system
from braid.core.system import format_bytes
from braid.engine import Engine, Executor
from braid.engine.drafting.drafter import Drafter
from braid.engine.drafting.head import HeadDrafter
from braid.engine.drafting.length import AdaptiveLength, DraftLength
from braid.engine.drafting.ngram import NgramDrafter
from braid.errors import BraidError
from braid.ops.sharding import LayoutError
from braid.runtime.budget import Budget, Capacity
from braid.runtime.layouts import check_layout, layout_of, refuse
from braid.runtime.ranks.balancer import Balancer
from braid.runtime.ranks.executor import ReplicaExecutor
from braid.runtime.ranks.group import Ranks
from braid.runtime.ranks.rank import Rank
from braid.runtime.ranks.replicas import Replicas
from braid.runtime.worker import Needs, Worker

logger = logging.getLogger("braid")


@dataclass(frozen=True)
class Started:
    engine: Engine | Replicas
    max_model_len: int
    ranks: Ranks | None = None  # unless the model runs in this process
    balancer: Balancer | None = None


def _portable(name: str | os.PathLike[str], revision: str | None, ranks: Ranks) -> str:
    """A path that holds in another working directory. A Hub id stays one only for ranks that may be on other hosts."""
    is_elsewhere = any(not seat.address.startswith("127.") for seat in ranks.seats)
    if is_elsewhere and not os.path.exists(os.path.expanduser(name)):
        return os.fspath(name)
    return os.path.abspath(locate(name, revision))


class Plan:
    """All that can be decided from a checkpoint's headers. Only `start` reads weights."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        backend, device = choose_backend(options.backend, options.device, options.cpu_moe)
        warn_about_gpu(options.backend, backend, device)
        self.options = options = replace(options, backend=backend, device=device)
        self.layout = layout_of(options)
        self.is_local = self.layout.size == 1 and options.distributed_executor_backend == "mp"
        num_threads = options.num_threads or system.usable_cores() if self.is_local else 1
        try:
            self.worker = Worker(checkpoint, options, self.layout, num_threads)  # the first rank, or its twin
            check_layout(self.worker.model, options)
        except LayoutError as error:
            raise refuse(error, checkpoint, options) from None
        self.checkpoint, self.model = self.worker.checkpoint, self.worker.model

    def local_budget(self, needs: list[Needs]) -> Budget:
        """If these ranks were all on this machine, where each would have a GPU of its own."""
        memory = self.worker.backend.memory()
        memories = [memory._replace(name=str(rank * memory.is_device)) for rank in range(len(needs))]
        return Budget(self.options, self.model.context_length, list(zip(needs, memories, strict=True)))

    def describe_speculation(self) -> str:
        config = self.worker.speculation
        adapts = config.num_speculative_tokens is None
        return f"{config.method}, {'up to ' * adapts}{config.max_drafts} drafts a step" if config.max_drafts else "none"

    def start(self, name: str | os.PathLike[str]) -> Started:
        """Other processes find the model by this name."""
        if self.is_local:
            budget = self.local_budget([self.worker.needs()])
            capacity, counts = self._settle(budget)
            self.worker.load(counts, budget.maps_experts, budget.resident_bytes[0])
            return Started(self._engine(self.worker, budget, capacity), capacity.max_model_len)
        ranks = self._launch()
        try:
            return self._start_ranks(ranks, _portable(name, self.options.revision, ranks))
        except BaseException:
            ranks.close()
            raise

    def _launch(self) -> Ranks:
        on_ray = self.options.distributed_executor_backend == "ray"
        for package in ("torch", "ray")[: 1 + on_ray]:
            if not importlib.util.find_spec(package):
                raise BraidError(f"this layout needs {package}: install Braid with its [distributed] extra")
        if on_ray:
            from braid.runtime.ranks.ray_actors import RayActors

            return RayActors(Rank, self.layout.size, self.options.device.startswith("cuda"))
        from braid.runtime.ranks.processes import Processes

        return Processes(Rank, self.layout.size)

    def _start_ranks(self, ranks: Ranks, name: str) -> Started:
        layout, options, drafts = self.layout, self.options, self.options.speculation
        if drafts.model:
            head = _portable(drafts.model, drafts.revision, ranks)
            options = replace(options, speculative_config={**(options.speculative_config or {}), "model": head})
        opened = [ranks.call(seat.rank, "open", name, options, layout.of_rank(seat.rank), seat) for seat in ranks.seats]
        budget = Budget(options, self.model.context_length, ranks.results(opened))
        capacity, counts = self._settle(budget)
        ranks.results(
            ranks.call(seat.rank, "load", counts, budget.maps_experts, budget.resident_bytes[0] * (seat.rank == 0))
            for seat in ranks.seats
        )
        placements = {number: each.placement for number, each in self.model.mixtures.items() if each.placement}
        balancer = (
            Balancer(ranks, layout, len(self.model.layers), placements, options.eplb) if options.enable_eplb else None
        )
        engines = [
            self._engine(ReplicaExecutor(ranks, layout, replica, balancer), budget, capacity)
            for replica in range(layout.data_size)
        ]
        return Started(Replicas(engines, ranks, balancer), capacity.max_model_len, ranks, balancer)

    def _settle(self, budget: Budget) -> tuple[Capacity, list[int]]:
        """With the number of each `Unit`."""
        capacity = budget.capacity()
        self._report(budget, capacity)
        return capacity, [capacity.cache_bytes // size if size else 0 for size in budget.footprint.unit_bytes]

    def _engine(self, executor: Executor, budget: Budget, capacity: Capacity) -> Engine:
        config, limits, drafter = self.worker.speculation, self.worker.limits, Drafter()
        if shifts := self.worker.shifts:
            drafter = HeadDrafter(executor, shifts, limits, self.model.vocab_size, config.draft_vocabulary)
        elif config.max_drafts:
            drafter = NgramDrafter(config.prompt_lookup_min, config.prompt_lookup_max)
        kind = AdaptiveLength if config.num_speculative_tokens is None and config.method else DraftLength
        cache = CacheManager(budget.footprint, capacity.cache_bytes, self.options.enable_prefix_caching)
        return Engine(executor, cache, limits, drafter, kind(config.max_drafts), self.layout.spans_replicas)

    def _report(self, budget: Budget, capacity: Capacity) -> None:
        weights, layout = self.checkpoint.weights, self.layout
        if budget.mapped_bytes:
            reason = "as asked" if self.options.mmap_experts else "since the model does not fit in memory"
            logger.warning(
                "%s of experts stay memory-mapped, %s; this is slower", format_bytes(budget.mapped_bytes), reason
            )
        elif self.options.mmap_experts:
            logger.warning("mmap_experts has no effect: the model has no experts that this backend can map")
        if not layout.whole_experts and any(each.placement for each in self.model.mixtures.values()):
            logger.warning(
                "%d ranks would cut the experts' quantized blocks, so each holds whole ones", layout.tensor_size
            )
        if target := weights.target:
            sizes = weights.bytes_by_format()
            others = ", ".join(f"{format_bytes(size)} of {name}" for name, size in sizes.items() if name != target.name)
            level = logging.INFO if sizes.get(target.name, 0) > 0.9 * sum(sizes.values()) else logging.WARNING
            logger.log(level, "quantizing to %s; what is quantized already, or is spared, stays: %s", target, others)
        if capacity.shortage:
            logger.warning("%s; max_model_len is %d", capacity.shortage, capacity.max_model_len)
        if left_out := weights.left_out():
            logger.warning("running the text model only; left out: %s", left_out)
        logger.info(
            "loading %s on %s: %s of weights, a cache of up to %s, a context of %d tokens; speculation: %s",
            self.checkpoint.path,
            self.worker.backend.description if self.is_local else f"{layout.size} {self.options.backend} ranks",
            format_bytes(budget.weight_bytes),
            format_bytes(capacity.cache_bytes),
            capacity.max_model_len,
            self.describe_speculation(),
        )
