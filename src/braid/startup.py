"""From options to a loaded engine whose cache and context fit this machine."""

import logging
from dataclasses import dataclass

from braid import system
from braid.backends import create_backend
from braid.batch import PAGE_TOKENS
from braid.cache.manager import CacheManager, pages_for
from braid.checkpoint import Checkpoint
from braid.engine import Engine, Limits
from braid.errors import BraidError
from braid.layers.decoder import Decoder
from braid.options import Options
from braid.system import format_bytes
from braid.worker import Worker

logger = logging.getLogger("braid")

_WORKING_BYTES = 200 * 2**20  # set aside for activations, logits and the interpreter
_LOGIT_BYTES = 32 * 2**20  # in one step, unless one row for each sequence is more


@dataclass(frozen=True)
class Capacity:
    num_pages: int
    max_model_len: int


def fit(options: Options, context_length: int, weight_bytes: int, page_bytes: int) -> Capacity:
    length = options.max_model_len or context_length
    if length > context_length:
        raise BraidError(f"max_model_len {length} is more than the model's context of {context_length} tokens")
    available = system.available_memory()
    spare = available - weight_bytes - _WORKING_BYTES
    if spare < page_bytes:
        needed = format_bytes(weight_bytes + _WORKING_BYTES + page_bytes)
        raise BraidError(f"the model needs {needed} of memory, but only {format_bytes(available)} is available")
    budget = options.kv_cache_memory_bytes
    if budget is None:
        budget = max(spare // 2, min(spare, page_bytes * pages_for(options.max_model_len or 1)))
    elif budget > spare:
        raise BraidError(
            f"kv_cache_memory_bytes is {format_bytes(budget)}, but the weights leave {format_bytes(spare)}"
        )
    num_pages = budget // page_bytes
    if num_pages < pages_for(length):
        shortage = (
            f"a context of {length} tokens needs a cache of {format_bytes(page_bytes * pages_for(length))}, "
            f"but there is room for {format_bytes(budget)}"
        )
        if options.max_model_len or not num_pages:
            raise BraidError(shortage)
        length = num_pages * PAGE_TOKENS
        logger.warning("%s; max_model_len is %d", shortage, length)
    if options.kv_cache_memory_bytes is None:
        num_pages = min(num_pages, max(options.max_num_seqs, 16) * pages_for(length))
    return Capacity(num_pages, length)


def start_engine(checkpoint: Checkpoint, model: Decoder, options: Options) -> tuple[Engine, int]:
    """The engine and its max_model_len."""
    backend = create_backend(options.backend, options.device, options.num_threads or system.usable_cores())
    weight_bytes = sum(map(backend.weight_bytes, checkpoint.weights.taken.values()))
    page_bytes = sum(map(backend.page_bytes, model.states))
    capacity = fit(options, model.context_length, weight_bytes, page_bytes)
    logger.info(
        "loading %s on %s: %s of weights, a cache of up to %s, a context of %d tokens",
        checkpoint.path,
        backend.description,
        format_bytes(weight_bytes),
        format_bytes(capacity.num_pages * page_bytes),
        capacity.max_model_len,
    )
    limits = Limits(
        num_sequences=options.max_num_seqs,
        num_tokens=options.max_num_batched_tokens,
        num_logit_rows=max(options.max_num_seqs, _LOGIT_BYTES // (4 * model.vocab_size)),
    )
    cache = CacheManager(capacity.num_pages, options.enable_prefix_caching)
    return Engine(Worker(model, backend, capacity.num_pages), cache, limits), capacity.max_model_len
