"""One sequence's share of a step, and the batch that several such shares make."""

from collections import abc
from dataclasses import dataclass, field

from braid.cache import NO_UNIT, Lease, pages_for
from braid.core.batch import Batch
from braid.engine.sequence import Sequence


@dataclass(slots=True, kw_only=True)
class Chunk:
    """The rows that one sequence has in a batch: its known tokens `start:stop`, and then its drafts.

    A draft head that has passed the known tokens has a `start` beyond `stop`, and the chunk then begins at a draft.
    """

    sequence: Sequence
    lease: Lease
    start: int
    stop: int
    first_logit: int  # the position from which logits are wanted; from `end` on if none are
    max_drafts: int = 0  # how many drafts the step has room for
    drafts: list[int] = field(default_factory=list)  # set by the drafter
    num_accepted: int = 0  # how many of the drafts were right, set once the model has run

    @property
    def end(self) -> int:
        """The position after the last row."""
        return self.stop + len(self.drafts)

    @property
    def accepted_end(self) -> int:
        """The position after the last row that is a known token or an accepted draft."""
        return self.stop + self.num_accepted


def build_batch(
    chunks: list[Chunk],
    *,
    hidden_sources: abc.Sequence[int] = (),
    hidden_targets: abc.Sequence[int] = (),
    head_strips: abc.Sequence[int] = (),
) -> Batch:
    """Returns the batch that has the chunks' rows one after another. The keywords are passed on as they are."""
    token_ids: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    row_starts = [0]
    pages: list[int] = []
    window_pages: list[int] = []
    page_starts = [0]
    source_slots: list[int] = []
    row_slots: list[int] = []
    num_replayed: list[int] = []
    num_drafts: list[int] = []

    for chunk in chunks:
        lease = chunk.lease
        start = chunk.start
        end = chunk.end

        token_ids += chunk.sequence.token_ids[start : chunk.stop]
        token_ids += chunk.drafts[max(start - chunk.stop, 0) :]
        positions += range(start, end)
        num_rows = len(token_ids)
        logit_rows += range(num_rows - (end - chunk.first_logit), num_rows)
        row_starts.append(num_rows)

        num_pages = pages_for(end)
        pages += lease.pages[:num_pages]
        window_pages += lease.window_pages[:num_pages]
        page_starts.append(len(pages))

        if lease.save_slots:  # only a model with recurrent state has any
            source_slots.append(lease.slot)
            row_slots += [lease.save_slots.get(position + 1, NO_UNIT) for position in range(start, end)]
            num_replayed.append(lease.num_committed - lease.num_in_slot)
            num_drafts.append(len(chunk.drafts))

    return Batch.of(
        token_ids=token_ids,
        positions=positions,
        row_starts=row_starts,
        pages=pages,
        page_starts=page_starts,
        logit_rows=logit_rows,
        window_pages=window_pages,
        source_slots=source_slots,
        row_slots=row_slots,
        num_replayed=num_replayed,
        num_drafts=num_drafts,
        hidden_sources=hidden_sources,
        hidden_targets=hidden_targets,
        head_strips=head_strips,
    )
