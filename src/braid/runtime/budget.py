"""How much cache and context there is room for."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from braid.cache import Footprint
from braid.config.options import Options
from braid.core.system import Memory, format_bytes
from braid.errors import BraidError
from braid.runtime.worker import Needs

_WORKING_BYTES = 200 * 2**20  # set aside for activations, logits and the interpreter
_DEVICE_WORKING_BYTES = 2**30  # the same on a GPU, with its graphs
_DEVICE_SHARE = 0.9  # of its free memory, by default
_USEFUL_CONTEXT = 4096  # tokens; experts are mapped rather than leave room for fewer
_NODE_BYTES = 1024  # a page's node in the prefix tree, which counts for a model with no full-attention layer


@dataclass(frozen=True)
class Capacity:
    cache_bytes: int
    max_model_len: int
    shortage: str = ""  # why that is less than the model's context


def footprint_of(ranks: Sequence[Needs]) -> Footprint:
    """All ranks have the same pages and slots, so the largest of each kind count."""
    page, window_page, slot = map(max, zip(*(rank.units for rank in ranks), strict=True))
    return Footprint(page or _NODE_BYTES, window_page, slot, max(rank.window for rank in ranks))


class Budget:
    """Figures are for one rank, in the memory that is shortest."""

    def __init__(self, options: Options, context_length: int, ranks: Sequence[tuple[Needs, Memory]]) -> None:
        self._options, self._context_length, self._ranks = options, context_length, ranks
        self.footprint = footprint_of([needs for needs, _ in ranks])
        self.maps_experts = self._should_map()
        self.weight_bytes = sum(needs.weights for needs, _ in ranks)
        self.mapped_bytes = sum(needs.mappable for needs, _ in ranks) * self.maps_experts
        self.resident_bytes = [needs.weights - needs.mappable * self.maps_experts for needs, _ in ranks]

    def _room(self, maps_experts: bool) -> tuple[int, int]:
        """What is available, and what of it is taken before the cache."""
        sharing: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for needs, memory in self._ranks:
            fixed = needs.weights - needs.mappable * maps_experts
            fixed += _DEVICE_WORKING_BYTES if memory.is_device else _WORKING_BYTES
            sharing[memory.name].append((memory.available, fixed))
        rooms = [
            (min(available for available, _ in each) // len(each), sum(fixed for _, fixed in each) // len(each))
            for each in sharing.values()
        ]
        return min(rooms, key=lambda room: room[0] - room[1])

    def _cache_for(self, length: int) -> int:
        return self.footprint.least_budget(length, self._options.max_num_batched_tokens)

    def _should_map(self) -> bool:
        options, (available, fixed) = self._options, self._room(maps_experts=False)
        if options.mmap_experts is not None:
            return options.mmap_experts
        length = min(options.max_model_len or _USEFUL_CONTEXT, self._context_length)
        return fixed + (options.kv_cache_memory_bytes or self._cache_for(length)) > 0.95 * available

    def capacity(self) -> Capacity:
        options, needed, context_length = self._options, self._cache_for, self._context_length
        length = options.max_model_len or context_length
        if length > context_length:
            raise BraidError(f"max_model_len {length} is more than the model's context of {context_length} tokens")
        available, fixed = self._room(self.maps_experts)
        if (spare := available - fixed) < needed(2):
            advice = "; cpu_moe keeps experts in the host's memory" * (
                self._ranks[0][1].is_device and not options.cpu_moe
            )
            least = format_bytes(fixed + needed(2)) + " a rank" * (len(self._ranks) > 1)
            raise BraidError(
                f"the model needs {least} of memory, but only {format_bytes(available)} is available{advice}"
            )
        budget, utilization = options.kv_cache_memory_bytes, options.gpu_memory_utilization
        utilization = utilization or (_DEVICE_SHARE if self._ranks[0][1].is_device else None)
        if budget is None and utilization is not None:
            budget = min(spare, int(available * utilization) - fixed)
            if budget < needed(2):
                raise BraidError(
                    f"gpu_memory_utilization leaves less than the {format_bytes(fixed + needed(2))} needed"
                )
        elif budget is None:
            useful = max(options.max_num_seqs, 16) * self.footprint.sequence_bytes(length, length, num_slots=8)
            share = spare // (4 if self.mapped_bytes else 2)  # mapped experts need the rest
            budget = min(max(share, min(spare, needed(options.max_model_len or 2))), useful)
        elif budget > spare:
            raise BraidError(
                f"kv_cache_memory_bytes is {format_bytes(budget)}, but the weights leave {format_bytes(spare)}"
            )
        if needed(length) <= budget:
            return Capacity(budget, length)
        shortage = f"a context of {length} tokens needs a cache of {format_bytes(needed(length))}, "
        shortage += f"but there is room for {format_bytes(budget)}"
        if options.max_model_len or budget < needed(2):
            raise BraidError(shortage)
        return Capacity(budget, bisect.bisect_right(range(1, length), budget, key=needed), shortage)
