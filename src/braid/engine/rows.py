"""Divides the rows of one batch among streams, prompts and drafts.

A *stream* is a running sequence that has only its reply's last token to compute. Any other counts as a *prompt*.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby

from braid.core.arithmetic import ceil_div
from braid.engine.chunk import Chunk
from braid.engine.drafting.length import DraftLength
from braid.engine.pacer import MIN_PREFILL_ROWS
from braid.engine.queue import Urgency, request_key
from braid.engine.sequence import Sequence

# Each of these is given one part in so many of the rows that are left when its turn comes, if it has a use for them.
_DRAFTS_DIVISOR = 4  # drafts, while prompts want the same rows
_OLDEST_DIVISOR = 3  # the oldest prompt of the best priority, which shorter ones would otherwise starve
_OUTRANKED_DIVISOR = 6  # the prompts of all other priorities


@dataclass(slots=True)
class Room:
    """The rows that are left in the batch that is being scheduled."""

    num_tokens: int
    num_logit_rows: int

    @property
    def num_rows(self) -> int:
        """How many rows with logits fit."""
        return min(self.num_tokens, self.num_logit_rows)

    def take(self, num_tokens: int, num_logit_rows: int) -> None:
        self.num_tokens -= num_tokens
        self.num_logit_rows -= num_logit_rows


def is_stream(sequence: Sequence) -> bool:
    """Returns whether a running sequence has only its reply's last token to compute."""
    assert sequence.lease is not None
    return sequence.num_generated > 0 and sequence.lease.num_committed == len(sequence.token_ids) - 1


def would_get_rows(urgency: Urgency, others: list[Urgency], num_rows: int) -> bool:
    """Returns whether a prompt that is not the oldest would get some of the rows that it shares with other prompts."""
    if sum(other.num_tokens for other in others if other <= urgency) < num_rows:
        return True
    best_priority = min((other.priority for other in others), default=urgency.priority)
    if urgency.priority <= best_priority:
        return False
    return all(urgency.num_tokens < other.num_tokens for other in others if other.priority > best_priority)


def divide(
    room: Room, streams: list[Sequence], prompts: Mapping[Sequence, Urgency], draft_length: DraftLength
) -> list[Chunk]:
    """Returns the chunks of a batch. The streams and the prompts are each given in the order of their standing.

    Each stream gets one row. Prompts come next, and drafts get what they leave, but for a small share.
    """
    streams = streams[: _max_streams(room, streams, prompts.values())]
    room.take(len(streams), len(streams))
    chunks = [_chunk_of(sequence, num_tokens=1) for sequence in streams]

    num_drafts = 0
    if draft_length.limit:
        for chunk in chunks:
            # The last token of a reply is sampled after the last draft, and needs no draft of its own.
            num_tokens_left = chunk.sequence.max_length - chunk.stop
            num_wanted = draft_length.choose(chunk.sequence, len(streams) + len(prompts))
            chunk.max_drafts = min(num_wanted, num_tokens_left - 1)
            num_drafts += chunk.max_drafts

    prompt_chunks = []
    if prompts:
        num_spare = max(min(room.num_tokens - MIN_PREFILL_ROWS, room.num_logit_rows), 0)
        num_kept = min(num_drafts, num_spare // _DRAFTS_DIVISOR)
        room.take(num_kept, num_kept)
        prompt_chunks = _divide_among_prompts(room, prompts)
        room.take(-num_kept, -num_kept)
    if num_drafts > room.num_rows:
        _cut_drafts(chunks, room.num_rows)
    return chunks + prompt_chunks


def _chunk_of(sequence: Sequence, *, num_tokens: int) -> Chunk:
    lease = sequence.lease
    assert lease is not None
    start = lease.num_committed
    return Chunk(
        sequence=sequence, lease=lease, start=start, stop=start + num_tokens, first_logit=sequence.first_logit_position
    )


def _max_streams(room: Room, streams: list[Sequence], prompts: Iterable[Urgency]) -> int:
    """Returns how many streams get a row. Where they would fill the batch, further choices leave some to prompts."""
    num_kept = min(sum(prompt.num_tokens for prompt in prompts), MIN_PREFILL_ROWS)
    if len(streams) + num_kept <= room.num_tokens:
        return room.num_rows
    num_requests = len({request_key(sequence) for sequence in streams})
    return min(max(room.num_tokens - num_kept, num_requests), room.num_rows)


def _divide_among_prompts(room: Room, prompts: Mapping[Sequence, Urgency]) -> list[Chunk]:
    """Returns the chunks of those prompts that get rows: the most urgent first, after the shares that others have."""
    chunks = {sequence: _chunk_of(sequence, num_tokens=0) for sequence in prompts}
    oldest = min(prompts, key=lambda sequence: prompts[sequence].priority)
    outranked = [sequence for sequence in prompts if prompts[sequence].priority > prompts[oldest].priority]
    outranked.sort(key=lambda sequence: prompts[sequence].num_tokens)

    _extend([chunks[oldest]], room, _OLDEST_DIVISOR)
    _extend([chunks[sequence] for sequence in outranked], room, _OUTRANKED_DIVISOR)
    _extend([chunks[sequence] for sequence in sorted(prompts, key=prompts.__getitem__)], room, divisor=1)
    return [chunk for chunk in chunks.values() if chunk.stop > chunk.start]


def _extend(chunks: list[Chunk], room: Room, divisor: int) -> None:
    """Adds known tokens to the chunks, each as far as it can go, from one part in `divisor` of the room."""
    share = Room(ceil_div(room.num_tokens, divisor), ceil_div(room.num_logit_rows, divisor))
    for chunk in chunks:
        next_logit = max(chunk.first_logit, chunk.stop)
        stop = min(len(chunk.sequence.token_ids), chunk.stop + share.num_tokens, next_logit + share.num_logit_rows)
        num_tokens = stop - chunk.stop
        num_logit_rows = max(stop - next_logit, 0)
        share.take(num_tokens, num_logit_rows)
        room.take(num_tokens, num_logit_rows)
        chunk.stop = stop


def _cut_drafts(chunks: list[Chunk], num_rows: int) -> None:
    """Lowers the chunks' `max_drafts` to this many in all: by priority, and evenly within one."""
    for _, group in groupby(chunks, key=lambda chunk: chunk.sequence.priority):
        equals = sorted(group, key=lambda chunk: chunk.max_drafts)
        for number, chunk in enumerate(equals):
            chunk.max_drafts = min(chunk.max_drafts, ceil_div(num_rows, len(equals) - number))
            num_rows -= chunk.max_drafts
