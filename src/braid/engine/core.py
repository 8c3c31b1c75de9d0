"""The step: schedule, execute, commit."""

from typing import Protocol

from braid.batch import Batch, Unit
from braid.cache import CacheManager, pages_for
from braid.engine.scheduler import Chunk, Limits, Scheduler
from braid.engine.sequence import Sequence
from braid.sampling import Draw, Sample


class Executor(Protocol):
    def execute(self, batch: Batch, draws: list[Draw]) -> list[Sample]:
        """Runs the model, and makes one draw for each logit row. Both arguments are plain data."""

    def discard(self, units: list[tuple[Unit, int]]) -> None:
        """Frees the memory of these units of the cache, whose contents are no longer needed."""


def build_batch(chunks: list[Chunk]) -> Batch:
    token_ids, positions, pages, logit_rows, window_pages, source_slots, row_slots = (list[int]() for _ in range(7))
    row_starts, page_starts = [0], [0]
    for sequence, lease, start, stop, first_logit in chunks:
        token_ids += sequence.token_ids[start:stop]
        positions += range(start, stop)
        logit_rows += range(len(token_ids) - (stop - first_logit), len(token_ids))
        pages += lease.pages[: pages_for(stop)]
        window_pages += lease.window_pages[: pages_for(stop)]
        if lease.saves:
            source_slots.append(lease.slot)
            row_slots += [lease.saves.get(position + 1, -1) for position in range(start, stop)]
        row_starts.append(len(token_ids))
        page_starts.append(len(pages))
    return Batch.of(
        token_ids, positions, row_starts, pages, page_starts, logit_rows, window_pages, source_slots, row_slots
    )


class Engine:
    def __init__(self, executor: Executor, cache: CacheManager, limits: Limits) -> None:
        self.executor, self.cache = executor, cache
        self.scheduler = Scheduler(cache, limits)
        self._num_prompt_tokens = self._num_generated_tokens = self._num_successes = 0

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def finish(self, sequence: Sequence, reason: str) -> None:
        """Ends a sequence from outside, wherever it is. One that has ended already stays as it is."""
        if sequence.finish_reason is None:
            sequence.finish_reason = reason
            self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._num_successes += sequence.finish_reason in ("stop", "length")

    def step(self) -> list[Sequence]:
        """Returns the sequences that have a new token or have failed."""
        chunks = self.scheduler.schedule()
        if not chunks:
            return []
        if discards := self.cache.pools.discards:
            self.executor.discard(discards)
            discards.clear()
        draws = [chunk.sequence.draw(position) for chunk in chunks for position in range(chunk.first_logit, chunk.stop)]
        samples = iter(self.executor.execute(build_batch(chunks), draws))
        advanced = []
        for sequence, lease, _, stop, first_logit in chunks:
            self.cache.commit(lease, sequence.token_ids, stop)
            num_before = sequence.num_generated
            for position in range(first_logit, stop):
                sequence.accept(position, next(samples))
            if sequence.num_generated > num_before:
                self._num_generated_tokens += sequence.num_generated - num_before
                self._num_prompt_tokens += 0 if num_before else sequence.num_prompt_tokens
            elif sequence.finish_reason is None:
                continue
            advanced.append(sequence)
            if sequence.finish_reason is not None:
                self._retire(sequence)
        return advanced

    def metrics(self) -> dict[str, float]:
        scheduler = self.scheduler
        return {
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": min(self.cache.held_bytes / self.cache.budget, 1.0),
            "prompt_tokens": self._num_prompt_tokens,
            "generation_tokens": self._num_generated_tokens,
            "request_success": self._num_successes,
            "prefix_cache_queries": scheduler.num_queried_tokens,
            "prefix_cache_hits": scheduler.num_hit_tokens,
            "num_preemptions": scheduler.num_preemptions,
        }
