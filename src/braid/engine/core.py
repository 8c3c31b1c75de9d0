"""The step: schedule, draft, execute, commit."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from braid.cache import CacheManager
from braid.core.draw import Sample
from braid.engine.chunk import Chunk, build_batch
from braid.engine.drafting.drafter import Drafter
from braid.engine.drafting.length import DraftLength
from braid.engine.executor import Executor
from braid.engine.scheduler import Limits, Scheduler
from braid.engine.sequence import Sequence


class _Flight(NamedTuple):
    """A batch that is under way."""

    chunks: list[Chunk]
    began: float
    result: Callable[[], list[Sample]]


class Engine:
    def __init__(
        self,
        executor: Executor,
        cache: CacheManager,
        limits: Limits,
        drafter: Drafter | None = None,
        draft_length: DraftLength | None = None,
        in_lockstep: bool = False,
    ) -> None:
        """An engine in lockstep with others runs a batch in every step, if only an empty one."""
        self.executor, self.cache, self.in_lockstep = executor, cache, in_lockstep
        self._flights: deque[_Flight] = deque()
        self.drafter, self.draft_length = drafter or Drafter(), draft_length or DraftLength(0)
        self.scheduler = Scheduler(cache, limits, self.draft_length)
        self._num_prompt_tokens = self._num_generated_tokens = self._num_successes = 0
        self._num_drafting_steps = self._num_draft_tokens = 0
        self.accepted_by_position = [0] * self.draft_length.limit

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def finish(self, sequence: Sequence, reason: str) -> None:
        """Ends a sequence from outside, wherever it is. One that has ended already stays as it is."""
        if sequence.finish_reason is None:
            sequence.finish_reason = reason
            if sequence not in self.scheduler.under_way:
                self._retire(sequence)

    def restart(self, sequences: list[Sequence]) -> list[Sequence]:
        """After an interrupted step. Trusts nothing but these sequences' tokens. Returns those to be read anew."""
        self._flights.clear()
        self.scheduler.restart([sequence for sequence in sequences if not sequence.finish_reason])
        return sequences

    def reset_prefix_cache(self) -> None:
        self.cache.evict_all()

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._num_successes += sequence.finish_reason in ("stop", "length")

    def step(self) -> list[Sequence]:
        """Returns the sequences that have a new token or have failed."""
        while len(self._flights) < self.scheduler.limits.num_batches:
            if not (chunks := self.scheduler.schedule()) and not self.in_lockstep:
                break
            self._flights.append(self._launch(chunks))
        return self._land(*self._flights.popleft()) if self._flights else []

    def _launch(self, chunks: list[Chunk]) -> _Flight:
        self.scheduler.under_way.update(chunk.sequence for chunk in chunks)
        if discards := self.cache.pools.discards:
            self.executor.discard(discards)
            discards.clear()
        began = time.perf_counter()
        self.drafter.keep(self.cache.leases)
        self.drafter.propose(chunks)
        batch = build_batch(chunks, hidden_targets=self.drafter.hidden_targets(chunks))
        draws = [
            chunk.sequence.draw(position, chunk.drafts)
            for chunk in chunks
            for position in range(chunk.first_logit, chunk.end)
        ]
        return _Flight(chunks, began, self.executor.submit(batch, draws))

    def _land(self, chunks: list[Chunk], began: float, result: Callable[[], list[Sample]]) -> list[Sequence]:
        samples, advanced = iter(result()), []
        num_drafts = sum(len(chunk.drafts) for chunk in chunks)
        num_rows, seconds = sum(chunk.end - chunk.start for chunk in chunks), time.perf_counter() - began
        if chunks:
            self.draft_length.note_step(len(chunks), num_rows, num_drafts, seconds)
        if num_rows > len(chunks) + num_drafts:
            self.scheduler.pacer.note_prefill(num_rows, seconds)
        for chunk in chunks:
            self.scheduler.under_way.remove(chunk.sequence)
            own = [next(samples) for _ in range(chunk.first_logit, chunk.end)]
            if chunk.sequence.finish_reason is not None:  # from outside, while it was under way
                chunk.drafts = []
            elif self._accept(chunk, own):
                advanced.append(chunk.sequence)
        self.drafter.observe(chunks)
        for chunk in chunks:
            self.cache.commit(chunk.lease, chunk.sequence.token_ids, chunk.end)
            if chunk.sequence.finish_reason is not None:
                self._retire(chunk.sequence)
        return advanced

    def _accept(self, chunk: Chunk, samples: list[Sample]) -> bool:
        """Takes samples up to the first that differs from its draft, and leaves the chunk the drafts before that.
        Returns whether the sequence has a new token or has failed."""
        sequence, drafts, chunk.drafts = chunk.sequence, chunk.drafts, []
        num_before = sequence.num_generated
        for position, sample in enumerate(samples, chunk.first_logit):
            sequence.accept(position, sample)
            if sample.token < 0 or (drafts and drafts[len(chunk.drafts) :][:1] != [sample.token]):
                break
            if drafts:
                self.accepted_by_position[len(chunk.drafts)] += 1
                chunk.drafts.append(sample.token)
            if sequence.finish_reason is not None:
                break
        if drafts:
            self._num_drafting_steps += 1
            self._num_draft_tokens += len(drafts)
            self.draft_length.note_drafts(sequence, len(drafts), len(chunk.drafts))
        num_new = sequence.num_generated - num_before
        self._num_generated_tokens += num_new
        self._num_prompt_tokens += sequence.num_prompt_tokens if num_new and not num_before else 0
        return num_new > 0 or sequence.finish_reason is not None

    def metrics(self) -> dict[str, float]:
        scheduler = self.scheduler
        return {
            "num_requests_running": sum(not sequence.finish_reason for sequence in scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": min(self.cache.held_bytes / self.cache.budget, 1.0),
            "prompt_tokens": self._num_prompt_tokens,
            "generation_tokens": self._num_generated_tokens,
            "request_success": self._num_successes,
            "prefix_cache_queries": scheduler.num_queried_tokens,
            "prefix_cache_hits": scheduler.num_hit_tokens,
            "num_preemptions": scheduler.num_preemptions,
            "spec_decode_num_drafts": self._num_drafting_steps,
            "spec_decode_num_draft_tokens": self._num_draft_tokens,
            "spec_decode_num_accepted_tokens": sum(self.accepted_by_position),
        }
