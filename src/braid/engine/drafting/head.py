"""Drafts with an MTP or EAGLE-3 head.

A head has keys and values of its own in the model's pages, which it computes from the model's hidden states. It does
so lazily: when it drafts, and before a page is complete and can be shared. Until then the states wait in a store of
rows. While nothing is drafted, the head thus costs one pass for each page.
"""

from collections.abc import Set
from dataclasses import dataclass, field, replace

import numpy as np

from braid.cache import Lease
from braid.core.batch import PAGE_TOKENS, STRIP_TOKENS, Ints
from braid.core.draw import Draw, Sample
from braid.engine.chunk import Chunk, build_batch
from braid.engine.drafting.drafter import Drafter
from braid.engine.executor import Executor
from braid.engine.scheduler import Limits

_MIN_STRIPS = 256  # a vocabulary of this size is cheap enough whole


def num_hidden_rows(limits: Limits, num_stages: int) -> int:
    return limits.num_batches * limits.num_tokens + limits.num_sequences * (PAGE_TOKENS + num_stages)


@dataclass(slots=True)
class _Trail:
    """What the head knows of one running sequence."""

    followed: list[int]  # for each stage, the tokens whose keys are final
    last_uses: Ints  # for each strip of the vocabulary, when the sequence last had one of its tokens
    num_seen: int = 0  # by `last_uses`
    rows: dict[int, int] = field(default_factory=dict)  # the store's row for each position


class HeadDrafter(Drafter):
    def __init__(self, executor: Executor, shifts: list[int], limits: Limits, vocab_size: int, share: float) -> None:
        """Each draft is chosen from about this `share` of the vocabulary."""
        self._executor, self._shifts = executor, shifts
        self._num_rows, self._num_strips = num_hidden_rows(limits, len(shifts)), -(-vocab_size // STRIP_TOKENS)
        self._num_wanted = max(round(share * self._num_strips), _MIN_STRIPS)
        self._trails: dict[Lease, _Trail] = {}
        self._free: list[int] = []

    def keep(self, leases: Set[Lease]) -> None:
        for ended in self._trails.keys() - leases:
            self._free += self._trails.pop(ended).rows.values()
        if not self._trails:  # also makes good whatever an interrupt has lost
            self._free = list(reversed(range(self._num_rows)))
        for lease in leases - self._trails.keys():
            followed = [max(lease.num_committed, shift) for shift in self._shifts]
            self._trails[lease] = _Trail(followed, np.zeros(self._num_strips, np.int32))

    def propose(self, chunks: list[Chunk]) -> None:
        drafting, number = [chunk for chunk in chunks if chunk.max_drafts], 0
        strips = self._likely_strips(drafting)
        progress = {chunk.lease: list(self._trails[chunk.lease].followed) for chunk in drafting}
        while drafting:
            stage = min(number, len(self._shifts) - 1)
            parts = [
                replace(chunk, start=progress[chunk.lease][stage], first_logit=chunk.end - 1) for chunk in drafting
            ]
            # The model's own noise makes a draft as likely as can be to equal the model's choice.
            draws = [chunk.sequence.draw(chunk.end - 1, chunk.drafts)._replace(num_logprobs=None) for chunk in drafting]
            for chunk, sample in zip(drafting, self._run(stage, parts, draws, strips), strict=True):
                progress[chunk.lease][stage], self._trails[chunk.lease].followed[stage] = (
                    chunk.end,
                    max(chunk.stop, self._shifts[stage]),
                )
                chunk.drafts += [sample.token] * (sample.token >= 0)
            number += 1
            drafting = [chunk for chunk in drafting if len(chunk.drafts) == number < chunk.max_drafts]

    def hidden_targets(self, chunks: list[Chunk]) -> list[int]:
        return [self._row(chunk, position) for chunk in chunks for position in range(chunk.start, chunk.end)]

    def observe(self, chunks: list[Chunk]) -> None:
        completing = [chunk for chunk in chunks if chunk.end // PAGE_TOKENS > chunk.start // PAGE_TOKENS]
        for stage in range(len(self._shifts)):
            parts = [
                replace(chunk, start=self._trails[chunk.lease].followed[stage], first_logit=chunk.end)
                for chunk in completing
            ]
            if parts := [part for part in parts if part.start < part.end]:
                self._run(stage, parts, [], [])
            for part in parts:
                self._trails[part.lease].followed[stage] = part.end
        for chunk in chunks:
            trail = self._trails[chunk.lease]
            needed = range(min(trail.followed) - len(self._shifts), chunk.end)
            self._free += [trail.rows.pop(position) for position in list(trail.rows) if position not in needed]

    def _row(self, chunk: Chunk, position: int) -> int:
        rows = self._trails[chunk.lease].rows
        return rows[position] if position in rows else rows.setdefault(position, self._free.pop())

    def _run(self, stage: int, parts: list[Chunk], draws: list[Draw], strips: list[int]) -> list[Sample]:
        shift = self._shifts[stage]
        sources = [
            self._trails[part.lease].rows.get(position - shift, -1)
            for part in parts
            for position in range(part.start, part.end)
        ]
        targets = [self._row(part, position) for part in parts for position in range(part.first_logit, part.end)]
        batch = build_batch(parts, hidden_sources=sources, hidden_targets=targets, head_strips=strips)
        return self._executor.draft(stage, batch, draws)

    def _likely_strips(self, chunks: list[Chunk]) -> list[int]:
        """Tokenizers number frequent tokens first. So a sequence gets the strips that it used last, up to half of its
        share, and the first of the others. The very last strips, where control tokens are, come with any chat."""
        if self._num_wanted >= self._num_strips or not chunks:
            return []
        wanted = np.zeros(self._num_strips, bool)
        for chunk in chunks:
            trail, tokens, half = self._trails[chunk.lease], chunk.sequence.token_ids, self._num_wanted // 2
            trail.last_uses[np.array(tokens[trail.num_seen :], np.int32) // STRIP_TOKENS] = (
                np.arange(trail.num_seen, len(tokens)) + 1
            )
            trail.num_seen = len(tokens)
            latest = half + np.argpartition(trail.last_uses[half:], -half)[-half:]
            latest = latest[trail.last_uses[latest] > 0]
            wanted[latest] = wanted[: self._num_wanted - len(latest)] = True
        return list(np.flatnonzero(wanted).tolist())
