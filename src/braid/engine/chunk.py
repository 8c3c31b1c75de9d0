"""One sequence's share of a step, and the batch that several make."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from braid.cache import Lease, pages_for
from braid.core.batch import Batch
from braid.engine.sequence import Sequence


@dataclass(slots=True)
class Chunk:
    """The sequence's positions `start:stop` and then the drafts, with logits from `first_logit` on."""

    sequence: Sequence
    lease: Lease
    start: int
    stop: int
    first_logit: int
    max_drafts: int = 0  # that there is room for
    drafts: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.stop + len(self.drafts)


def build_batch(chunks: Iterable[Chunk], **others: list[int]) -> Batch:
    token_ids, positions, pages, logit_rows, window_pages = (list[int]() for _ in range(5))
    source_slots, row_slots, num_replayed, num_drafts = (list[int]() for _ in range(4))
    row_starts, page_starts = [0], [0]
    for chunk in chunks:
        lease, start, end = chunk.lease, chunk.start, chunk.end
        token_ids += chunk.sequence.token_ids[start : chunk.stop] + chunk.drafts[max(start - chunk.stop, 0) :]
        positions += range(start, end)
        logit_rows += range(len(token_ids) - (end - chunk.first_logit), len(token_ids))
        pages += lease.pages[: pages_for(end)]
        window_pages += lease.window_pages[: pages_for(end)]
        if lease.saves:
            source_slots.append(lease.slot)
            row_slots += [lease.saves.get(position + 1, -1) for position in range(start, end)]
            num_replayed.append(lease.num_committed - lease.num_saved)
            num_drafts.append(len(chunk.drafts))
        row_starts.append(len(token_ids))
        page_starts.append(len(pages))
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
        **others,
    )
