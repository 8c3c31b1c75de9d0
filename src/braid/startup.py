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


def fit(options: Options, context_length: int, weight_bytes: int, footprint: Footprint) -> Capacity:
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
        budget = min(max(spare // 2, min(spare, needed(options.max_model_len or 2))), useful)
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


def start_engine(checkpoint: Checkpoint, model: Decoder, options: Options) -> tuple[Engine, int]:
    """The engine and its max_model_len."""
    backend = create_backend(options.backend, options.device, options.num_threads or system.usable_cores())
    weight_bytes, footprint = (
        sum(map(backend.weight_bytes, checkpoint.weights.taken.values())),
        footprint_of(model, backend),
    )
    capacity = fit(options, model.context_length, weight_bytes, footprint)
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
