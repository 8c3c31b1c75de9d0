"""From options to a loaded engine whose cache and context fit this machine."""

import bisect
import logging
from dataclasses import dataclass

from braid import system
from braid.backends import create_backend
from braid.batch import CacheSpec, Unit
from braid.cache import CacheManager, Footprint
from braid.checkpoint import Checkpoint
from braid.engine import Engine, Limits
from braid.engine.draft_length import AdaptiveLength, DraftLength
from braid.engine.drafter import Drafter
from braid.engine.head_drafter import HeadDrafter, num_hidden_rows
from braid.engine.ngram_drafter import NgramDrafter
from braid.errors import BraidError
from braid.models import build_model
from braid.models.drafts import add_draft_head
from braid.ops import KVState
from braid.options import Options
from braid.parallel import RankLayout
from braid.system import format_bytes
from braid.worker import Worker

logger = logging.getLogger("braid")

_WORKING_BYTES = 200 * 2**20  # set aside for activations, logits and the interpreter
_LOGIT_BYTES = 32 * 2**20  # in one step, unless each sequence's own rows are more
_USEFUL_CONTEXT = 4096  # tokens; experts are mapped rather than leave room for fewer
_NODE_BYTES = 1024  # a page's node in the prefix tree, which counts for a model with no full-attention layer


@dataclass(frozen=True)
class Capacity:
    cache_bytes: int
    max_model_len: int
    shortage: str = ""  # why that is less than the model's context


class Plan:
    """All that can be decided from a checkpoint's headers. Only `start` reads weights."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self.checkpoint = checkpoint = checkpoint.quantized(options.quantization)
        self.options, self.model = options, build_model(checkpoint, RankLayout())
        self.speculation, head_weights = add_draft_head(self.model, checkpoint, options.speculation, RankLayout())
        self.weights = [*checkpoint.weights.taken.values(), *(head_weights.taken.values() if head_weights else ())]
        head, max_drafts = self.model.draft_head, self.speculation.max_drafts
        self._shifts = [stage.shift for stage in head.stages] if head else []
        self.limits = Limits(
            num_sequences=options.max_num_seqs,
            num_tokens=options.max_num_batched_tokens,
            num_logit_rows=max(options.max_num_seqs * (1 + max_drafts), _LOGIT_BYTES // (4 * self.model.vocab_size)),
            seconds=options.max_step_seconds,
        )
        cache = CacheSpec(options.kv_cache_dtype, max_drafts, num_hidden_rows(self.limits, len(self._shifts)))
        self.backend = create_backend(
            options.backend, options.device, options.num_threads or system.usable_cores(), cache
        )
        self.footprint = self._footprint()
        self.weight_bytes = sum(map(self.backend.weight_bytes, self.weights))
        experts = [weight for mixture in self.model.mixtures for weight in mixture.routed_weights]
        self.mapped_bytes = self.backend.keep_mapped(experts) if self._should_map() else 0

    def _footprint(self) -> Footprint:
        states = self.model.states
        page, window_page, slot = (
            sum(self.backend.unit_bytes(each) for each in states if each.unit == kind) for kind in Unit
        )
        window = max((state.window or 0 for state in states if isinstance(state, KVState)), default=0)
        return Footprint(page or _NODE_BYTES, window_page, slot, window)

    def _cache_for(self, length: int) -> int:
        return self.footprint.least_budget(length, self.limits.num_tokens)

    def _should_map(self) -> bool:
        if self.options.mmap_experts is not None:
            return self.options.mmap_experts
        length = min(self.options.max_model_len or _USEFUL_CONTEXT, self.model.context_length)
        cache_bytes = self.options.kv_cache_memory_bytes or self._cache_for(length)
        return self.weight_bytes + cache_bytes + _WORKING_BYTES > 0.95 * system.available_memory()

    def capacity(self) -> Capacity:
        options, needed, context_length = self.options, self._cache_for, self.model.context_length
        length = options.max_model_len or context_length
        if length > context_length:
            raise BraidError(f"max_model_len {length} is more than the model's context of {context_length} tokens")
        available, fixed = system.available_memory(), self.weight_bytes - self.mapped_bytes + _WORKING_BYTES
        if (spare := available - fixed) < needed(2):
            least = format_bytes(fixed + needed(2))
            raise BraidError(f"the model needs {least} of memory, but only {format_bytes(available)} is available")
        budget = options.kv_cache_memory_bytes
        if budget is None and options.gpu_memory_utilization is not None:
            budget = min(spare, int(available * options.gpu_memory_utilization) - fixed)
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

    def describe_speculation(self) -> str:
        config = self.speculation
        adapts = config.num_speculative_tokens is None
        return f"{config.method}, {'up to ' * adapts}{config.max_drafts} drafts a step" if config.max_drafts else "none"

    def start(self) -> tuple[Engine, int]:
        """The engine and its max_model_len."""
        capacity, config = self.capacity(), self.speculation
        self._report(capacity)
        counts = [capacity.cache_bytes // size if size else 0 for size in self.footprint.unit_bytes]
        worker, drafter = Worker(self.model, self.backend, counts), Drafter()
        if self._shifts:
            drafter = HeadDrafter(worker, self._shifts, self.limits, self.model.vocab_size, config.draft_vocabulary)
        elif config.max_drafts:
            drafter = NgramDrafter(config.prompt_lookup_min, config.prompt_lookup_max)
        length = (AdaptiveLength if config.num_speculative_tokens is None and config.method else DraftLength)(
            config.max_drafts
        )
        cache = CacheManager(self.footprint, capacity.cache_bytes, self.options.enable_prefix_caching)
        return Engine(worker, cache, self.limits, drafter, length), capacity.max_model_len

    def _report(self, capacity: Capacity) -> None:
        weights = self.checkpoint.weights
        if self.mapped_bytes:
            reason = "as asked" if self.options.mmap_experts else "since the model does not fit in memory"
            logger.warning(
                "%s of experts stay memory-mapped, %s; this is slower", format_bytes(self.mapped_bytes), reason
            )
        elif self.options.mmap_experts:
            logger.warning("mmap_experts has no effect: the model has no experts that this backend can map")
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
            self.backend.description,
            format_bytes(self.weight_bytes),
            format_bytes(capacity.cache_bytes),
            capacity.max_model_len,
            self.describe_speculation(),
        )
