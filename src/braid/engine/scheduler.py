"""Chooses the tokens of each step: first come, first served."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice

from braid.cache import CacheManager, Lease
from braid.core.batch import PAGE_TOKENS
from braid.engine.chunk import Chunk
from braid.engine.drafting.length import DraftLength
from braid.engine.pacer import Pacer
from braid.engine.sequence import Sequence


@dataclass(frozen=True)
class Limits:
    """Of one step."""

    num_sequences: int
    num_tokens: int
    num_logit_rows: int  # each is as wide as the vocabulary
    seconds: float | None = None  # aimed at, when there are prompts to compute
    num_batches: int = 1  # under way at once, one for each stage of a pipeline


def _num_shared(sequence: Sequence, other: Sequence) -> int:
    """The tokens, in whole pages, that a sequence could take from another."""
    if sequence.cache_salt != other.cache_salt:
        return 0
    ours, theirs, limit, end = sequence.token_ids, other.token_ids, sequence.first_logit_position, PAGE_TOKENS
    while end <= limit and ours[end - PAGE_TOKENS : end] == theirs[end - PAGE_TOKENS : end]:
        end += PAGE_TOKENS
    return end - PAGE_TOKENS


class Scheduler:
    def __init__(self, cache: CacheManager, limits: Limits, draft_length: DraftLength) -> None:
        self.cache, self.limits, self.draft_length = cache, limits, draft_length
        self.pacer = Pacer(limits.seconds)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []  # oldest first
        self.under_way: set[Sequence] = set()  # of those. Their leases must stay as they are.
        self.num_preemptions = self.num_queried_tokens = self.num_hit_tokens = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        if sequence.lease is not None:
            self.running.remove(sequence)
            self.cache.release(sequence.lease)
            sequence.lease = None

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        is_streaming = any(sequence.num_generated for sequence in self.running)
        num_tokens = self.pacer.max_rows(self.limits.num_tokens, len(self.running), is_streaming)
        num_logit_rows = self.limits.num_logit_rows
        preemptions_before = self.num_preemptions
        num_wanting = min(len(self.running) + len(self.waiting), self.limits.num_sequences)
        share = min(-(-num_wanting // self.limits.num_batches), num_tokens, num_logit_rows)
        ready = [sequence for sequence in self.running if sequence not in self.under_way][:share]
        while num_tokens and num_logit_rows and len(chunks) < share:
            if len(chunks) == len(ready):
                if self.num_preemptions > preemptions_before or not self._admit():
                    break
                ready.append(self.running[-1])
            sequence = ready[len(chunks)]
            lease = sequence.lease
            assert lease is not None
            # A long prompt leaves one row for each sequence behind it, so that no running stream stalls.
            num_behind = len(ready) - len(chunks) - 1
            start, first_logit = lease.num_committed, sequence.first_logit_position
            stop = min(
                len(sequence.token_ids), start + num_tokens - num_behind, first_logit + num_logit_rows - num_behind
            )
            if self.cache.takes_checkpoints and stop - start > 1:
                self._mark_branches(sequence, lease)
            num_drafts = 0
            if self.draft_length.limit and sequence.num_generated and start == len(sequence.token_ids) - 1:
                # Sequences share the step's spare rows, and the last token of a reply needs no verifying.
                room = min(min(num_tokens, num_logit_rows) // (num_behind + 1) - 1, sequence.max_length - stop - 1)
                num_drafts = min(self.draft_length.choose(sequence, len(ready)), room)
            if not (num_drafts and self.cache.prepare(lease, stop, num_drafts)):
                num_drafts = 0
                if not self.cache.prepare(lease, stop):
                    if (youngest := self.running[-1]) in self.under_way:
                        break
                    self._preempt(youngest)
                    ready = [each for each in ready if each is not youngest]
                    continue
            chunks.append(Chunk(sequence, lease, start, stop, first_logit, num_drafts))
            num_tokens -= stop - start + num_drafts
            num_logit_rows -= max(stop - first_logit, 1) + num_drafts
        return chunks

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.limits.num_sequences:
            return False
        sequence = next(iter(self.waiting))
        if self._will_be_cached(sequence):
            return False
        sequence.lease = self.cache.admit(
            sequence.token_ids,
            sequence.first_logit_position,
            self.limits.num_tokens,
            sequence.turn_ends,
            sequence.cache_salt,
        )
        if sequence.lease is None:
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.lease.num_committed
            if self.cache.prefix_caching:
                self.num_queried_tokens += sequence.num_prompt_tokens
                self.num_hit_tokens += sequence.num_cached_tokens
        return True

    def _will_be_cached(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to compute more of this one's prefix, which is then worth a wait."""
        if not self.cache.prefix_caching:
            return False
        num_reusable = self.cache.num_reusable(sequence.token_ids, sequence.first_logit_position, sequence.cache_salt)
        return any(
            other.lease is not None and _num_shared(sequence, other) > max(num_reusable, other.lease.num_committed)
            for other in self.running
        )

    def _mark_branches(self, sequence: Sequence, lease: Lease) -> None:
        """Asks for checkpoints where the next waiting sequences part from this one."""
        for waiting in islice(self.waiting, self.limits.num_sequences):
            lease.wanted[_num_shared(waiting, sequence)] = True

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens, and computes again what the prefix cache no longer has when its turn comes."""
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)
        self.num_preemptions += 1

    def restart(self, sequences: list[Sequence]) -> None:
        """Rebuilds all state from nothing, with these sequences waiting."""
        self.cache.clear()
        self.running, self.waiting, self.under_way = [], OrderedDict.fromkeys(sequences), set()
        for sequence in sequences:
            sequence.lease = None
