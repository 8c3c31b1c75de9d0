"""From options to a loaded engine whose cache and context fit this machine."""

import bisect
import logging
from dataclasses import dataclass
from typing import Any

from braid import system
from braid.backends import Backend, create_backend
from braid.batch import Unit
from braid.cache import CacheManager, Footprint
from braid.checkpoint import Checkpoint
from braid.engine import Engine, Limits
from braid.errors import BraidError
from braid.layers.decoder import Decoder
from braid.ops import KVState
from braid.options import Options
from braid.system import format_bytes
from braid.worker import Worker

logger = logging.getLogger("braid")

_WORKING_BYTES = 200 * 2**20  # set aside for activations, logits and the interpreter
_LOGIT_BYTES = 32 * 2**20  # in one step, unless one row for each sequence is more
_USEFUL_CONTEXT = 4096  # tokens; experts are mapped rather than leave room for fewer
_NODE_BYTES = 1024  # a page's node in the prefix tree, which counts for a model with no full-attention layer


@dataclass(frozen=True)
class Capacity:
    cache_bytes: int
    max_model_len: int
    shortage: str = ""  # why that is less than the model's context


def footprint_of(model: Decoder, backend: Backend[Any]) -> Footprint:
    page, window_page, slot = (
        sum(backend.unit_bytes(each) for each in model.states if each.unit == kind) for kind in Unit
    )
    window = max((state.window or 0 for state in model.states if isinstance(state, KVState)), default=0)
    return Footprint(page or _NODE_BYTES, window_page, slot, window)


def backend_for(options: Options) -> Backend[Any]:
    num_threads = options.num_threads or system.usable_cores()
    return create_backend(options.backend, options.device, num_threads, options.kv_cache_dtype)


def place_weights(checkpoint: Checkpoint, model: Decoder, backend: Backend[Any], options: Options) -> tuple[int, int]:
    """The bytes of weights that will be in memory, and of experts that stay in their files."""
    total, wanted = sum(map(backend.weight_bytes, checkpoint.weights.taken.values())), options.mmap_experts
    if wanted is None:
        length = min(options.max_model_len or _USEFUL_CONTEXT, model.context_length)
        cache_bytes = options.kv_cache_memory_bytes or footprint_of(model, backend).least_budget(
            length, options.max_num_batched_tokens
        )
        wanted = total + cache_bytes + _WORKING_BYTES > 0.95 * system.available_memory()
    experts = [weight for mixture in model.mixtures for weight in mixture.routed_weights]
    mapped = backend.keep_mapped(experts) if wanted else 0
    return total - mapped, mapped


def fit(options: Options, context_length: int, weight_bytes: int, footprint: Footprint, maps: bool = False) -> Capacity:
    """When a model `maps` its experts, most of the spare memory is left for them."""

    def needed(length: int) -> int:
        return footprint.least_budget(length, options.max_num_batched_tokens)

    length = options.max_model_len or context_length
    if length > context_length:
        raise BraidError(f"max_model_len {length} is more than the model's context of {context_length} tokens")
    available = system.available_memory()
    spare = available - weight_bytes - _WORKING_BYTES
    if spare < needed(2):
        least = format_bytes(weight_bytes + _WORKING_BYTES + needed(2))
        raise BraidError(f"the model needs {least} of memory, but only {format_bytes(available)} is available")
    budget = options.kv_cache_memory_bytes
    if budget is None:
        useful = max(options.max_num_seqs, 16) * footprint.sequence_bytes(length, length, num_slots=8)
        budget = min(max(spare // (4 if maps else 2), min(spare, needed(options.max_model_len or 2))), useful)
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


def _report_quantization(checkpoint: Checkpoint) -> None:
    if target := checkpoint.weights.target:
        sizes = checkpoint.weights.bytes_by_format()
        others = ", ".join(f"{format_bytes(size)} of {name}" for name, size in sizes.items() if name != target.name)
        level = logging.INFO if sizes.get(target.name, 0) > 0.9 * sum(sizes.values()) else logging.WARNING
        logger.log(level, "quantizing to %s; what is quantized already, or is spared, stays: %s", target, others)


def start_engine(checkpoint: Checkpoint, model: Decoder, options: Options) -> tuple[Engine, int]:
    """The engine and its max_model_len."""
    backend = backend_for(options)
    footprint, (weight_bytes, mapped_bytes) = (
        footprint_of(model, backend),
        place_weights(checkpoint, model, backend, options),
    )
    capacity = fit(options, model.context_length, weight_bytes, footprint, mapped_bytes > 0)
    if mapped_bytes:
        reason = "as asked" if options.mmap_experts else "since the model does not fit in memory"
        logger.warning("%s of experts stay memory-mapped, %s; this is slower", format_bytes(mapped_bytes), reason)
    elif options.mmap_experts:
        logger.warning("mmap_experts has no effect: the model has no experts that this backend can map")
    _report_quantization(checkpoint)
    if capacity.shortage:
        logger.warning("%s; max_model_len is %d", capacity.shortage, capacity.max_model_len)
    if left_out := checkpoint.weights.left_out():
        logger.warning("running the text model only; left out: %s", left_out)
    logger.info(
        "loading %s on %s: %s of weights, a cache of up to %s, a context of %d tokens",
        checkpoint.path,
        backend.description,
        format_bytes(weight_bytes),
        format_bytes(capacity.cache_bytes),
        capacity.max_model_len,
    )
    limits = Limits(
        num_sequences=options.max_num_seqs,
        num_tokens=options.max_num_batched_tokens,
        num_logit_rows=max(options.max_num_seqs, _LOGIT_BYTES // (4 * model.vocab_size)),
    )
    worker = Worker(model, backend, [capacity.cache_bytes // size if size else 0 for size in footprint.unit_bytes])
    cache = CacheManager(footprint, capacity.cache_bytes, options.enable_prefix_caching)
    return Engine(worker, cache, limits), capacity.max_model_len
