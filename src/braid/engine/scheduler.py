"""Chooses the tokens of each step: first come, first served."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice

from braid.cache import CacheManager, Lease
from braid.core.arithmetic import ceil_div
from braid.core.batch import PAGE_TOKENS
from braid.engine.chunk import Chunk
from braid.engine.drafting.length import DraftLength
from braid.engine.pacer import Pacer
from braid.engine.sequence import Sequence


@dataclass(frozen=True)
class Limits:
    """The bounds on what the scheduler runs at once."""

    num_sequences: int  # running, in all batches together
    num_tokens: int  # in one batch
    num_logit_rows: int  # in one batch; each is as wide as the vocabulary
    seconds: float | None = None  # that a step aims at, when it has prompts to compute
    num_batches: int = 1  # in flight at once, one for each stage of a pipeline


@dataclass(slots=True)
class _Room:
    """The rows that are left in the batch that is being scheduled."""

    num_tokens: int
    num_logit_rows: int

    def take(self, chunk: Chunk) -> None:
        """Deducts a chunk's rows. One without logits counts as having one, since a row was kept for it."""
        self.num_tokens -= chunk.stop - chunk.start + chunk.max_drafts
        self.num_logit_rows -= max(chunk.stop - chunk.first_logit, 1) + chunk.max_drafts


def _num_shared(sequence: Sequence, other: Sequence) -> int:
    """Returns the number of tokens, in whole pages, whose state a sequence could take from another."""
    if sequence.cache_salt != other.cache_salt:
        return 0
    num_shared = 0
    for end in range(PAGE_TOKENS, sequence.first_logit_position + 1, PAGE_TOKENS):
        if sequence.key_ids[num_shared:end] != other.key_ids[num_shared:end]:
            break
        num_shared = end
    return num_shared


class Scheduler:
    """Keeps the waiting and the running sequences, and divides each batch among them.

    There are no phases of prefill and decoding. A running sequence has some tokens that are known but not committed:
    many while its prompt is computed, and one after that. A step computes as many of them as it has room for.
    """

    def __init__(self, cache: CacheManager, limits: Limits, draft_length: DraftLength) -> None:
        self.cache = cache
        self.limits = limits
        self.draft_length = draft_length
        self.pacer = Pacer(limits.seconds)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # in the order in which they will be admitted
        self.running: list[Sequence] = []  # those with a lease, oldest first
        self.in_flight: set[Sequence] = set()  # those in a submitted batch, whose leases must stay as they are
        self.num_preemptions = 0
        self.num_queried_tokens = 0  # of prompts, looked up in the prefix cache
        self.num_hit_tokens = 0  # of those, found there

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Removes a waiting or running sequence, and ends its lease."""
        self.waiting.pop(sequence, None)
        if sequence.lease is not None:
            self.running.remove(sequence)
            self.cache.release(sequence.lease)
            sequence.lease = None

    def restart(self, sequences: list[Sequence]) -> None:
        """Rebuilds all state from nothing, with these sequences waiting."""
        self.cache.clear()
        self.waiting = OrderedDict.fromkeys(sequences)
        self.running = []
        self.in_flight = set()
        for sequence in sequences:
            sequence.restart()

    def schedule(self) -> list[Chunk]:
        """Returns the chunks of the next batch. The cache has room for each.

        Running sequences come first, from the oldest. Once each has its chunk, waiting ones are admitted for as long as
        rows are left. When the cache cannot hold a chunk, the youngest running sequence is preempted and the chunk is
        tried again, so the oldest always advances. A batch that has preempted admits nothing, since that would take
        back the room that it has just made.
        """
        room = self._empty_batch()
        max_chunks = self._max_chunks(room)
        # Chunk i is that of ready[i].
        ready = [sequence for sequence in self.running if sequence not in self.in_flight][:max_chunks]
        chunks: list[Chunk] = []
        has_preempted = False
        while room.num_tokens and room.num_logit_rows and len(chunks) < max_chunks:
            if len(chunks) == len(ready):
                if has_preempted or not self._admit_next():
                    break
                ready.append(self.running[-1])

            num_behind = len(ready) - len(chunks) - 1
            chunk = self._plan_chunk(ready[len(chunks)], room, num_behind=num_behind, batch_size=len(ready))
            if self._reserve(chunk):
                chunks.append(chunk)
                room.take(chunk)
                continue

            youngest = self.running[-1]
            if youngest in self.in_flight:  # it can be preempted only once its batch has completed
                break
            self._preempt(youngest)
            has_preempted = True
            if youngest in ready:
                ready.remove(youngest)
        return chunks

    def _empty_batch(self) -> _Room:
        """Returns the room in the next batch before it has any chunk."""
        is_streaming = any(sequence.num_generated for sequence in self.running)
        num_tokens = self.pacer.max_rows(self.limits.num_tokens, len(self.running), is_streaming=is_streaming)
        return _Room(num_tokens, self.limits.num_logit_rows)

    def _max_chunks(self, room: _Room) -> int:
        """Returns how many sequences a batch may have. The batches of a pipeline each get an equal share of them."""
        num_sequences = min(len(self.running) + len(self.waiting), self.limits.num_sequences)
        share = ceil_div(num_sequences, self.limits.num_batches)
        return min(share, room.num_tokens, room.num_logit_rows)

    def _plan_chunk(self, sequence: Sequence, room: _Room, *, num_behind: int, batch_size: int) -> Chunk:
        """Returns the chunk that a running sequence should get, if the cache can hold it.

        A long prompt leaves one row for each of the `num_behind` sequences after it, so that no running stream stalls.
        """
        lease = sequence.lease
        assert lease is not None
        num_known = len(sequence.token_ids)
        start = lease.num_committed
        first_logit = sequence.first_logit_position
        stop = min(num_known, start + room.num_tokens - num_behind, first_logit + room.num_logit_rows - num_behind)
        if self.cache.takes_snapshots and stop - start > 1:
            self._plan_branch_snapshots(sequence, lease)

        max_drafts = 0
        if self.draft_length.limit and sequence.num_generated and start == num_known - 1:
            # The sequence shares the spare rows evenly with those behind it, and one of its rows is its last token.
            num_own_rows = min(room.num_tokens, room.num_logit_rows) // (num_behind + 1)
            # The last token of a reply is sampled after the last draft, and needs no draft of its own.
            num_tokens_left = sequence.max_length - stop
            max_drafts = min(self.draft_length.choose(sequence, batch_size), num_own_rows - 1, num_tokens_left - 1)
        return Chunk(
            sequence=sequence, lease=lease, start=start, stop=stop, first_logit=first_logit, max_drafts=max_drafts
        )

    def _plan_branch_snapshots(self, sequence: Sequence, lease: Lease) -> None:
        """Asks for major snapshots where the next waiting sequences part from this one."""
        for waiting in islice(self.waiting, self.limits.num_sequences):
            lease.planned_snapshots[_num_shared(waiting, sequence)] = True

    def _reserve(self, chunk: Chunk) -> bool:
        """Has the cache make room for a chunk, and returns whether it could. The chunk gives up its drafts first."""
        if chunk.max_drafts and self.cache.prepare(chunk.lease, chunk.stop, chunk.max_drafts):
            return True
        chunk.max_drafts = 0
        return self.cache.prepare(chunk.lease, chunk.stop)

    def _admit_next(self) -> bool:
        """Makes the first waiting sequence the youngest running one, if it can start. Returns whether it did."""
        if not self.waiting or len(self.running) >= self.limits.num_sequences:
            return False
        sequence = next(iter(self.waiting))
        if self._will_be_cached(sequence):
            return False
        sequence.lease = self.cache.admit(
            sequence.key_ids,
            limit=sequence.first_logit_position,
            chunk=self.limits.num_tokens,
            turn_ends=sequence.turn_ends,
            salt=sequence.cache_salt,
        )
        if sequence.lease is None:
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        if sequence.num_cached_tokens is None:  # a preempted sequence is not counted again
            sequence.num_cached_tokens = sequence.lease.num_committed
            if self.cache.prefix_caching:
                self.num_queried_tokens += sequence.num_prompt_tokens
                self.num_hit_tokens += sequence.num_cached_tokens
        return True

    def _will_be_cached(self, sequence: Sequence) -> bool:
        """Returns whether a running sequence is about to compute more of this one's prefix, which is worth a wait."""
        if not self.cache.prefix_caching:
            return False
        num_reusable = self.cache.num_reusable(sequence.key_ids, sequence.first_logit_position, sequence.cache_salt)
        for other in self.running:
            assert other.lease is not None
            if _num_shared(sequence, other) > max(num_reusable, other.lease.num_committed):
                return True
        return False

    def _preempt(self, sequence: Sequence) -> None:
        """Sends a running sequence back to the front of the queue.

        It keeps its tokens. When its turn comes, it computes again whatever the prefix cache has lost by then.
        """
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)
        self.num_preemptions += 1
