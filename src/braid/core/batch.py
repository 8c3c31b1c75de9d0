"""What the engine hands a backend for one step."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 32
STRIP_TOKENS = 32  # of the vocabulary, that an output head scores together
MAX_DRAFTS = 32

Ints = NDArray[np.int32]
_NOTHING = np.empty(0, np.int32)


class Unit(IntEnum):
    """The cache has a pool of each."""

    PAGE = 0  # PAGE_TOKENS tokens of all full-attention layers
    WINDOW_PAGE = 1  # the same of all window layers
    SLOT = 2  # all recurrent layers at one position


class CacheSpec(NamedTuple):
    """What a backend's cache must provide besides the model's states."""

    type: str = "auto"  # of keys and values: "auto", "fp8" or "int8"
    max_drafts: int = 0  # in a slot's log
    num_hidden_rows: int = 0


class Batch(NamedTuple):
    """Consecutive tokens of several sequences, one row each. Prefill, decode and verification are all just rows.

    Sequence s has rows `row_starts[s]:row_starts[s + 1]` and the page table `pages[page_starts[s]:page_starts[s + 1]]`,
    whose entry i holds positions from `i * PAGE_TOKENS` on. The fields of a pool that the model lacks are empty.
    """

    token_ids: Ints  # [rows]
    positions: Ints  # [rows]
    row_starts: Ints  # [sequences + 1]
    pages: Ints
    page_starts: Ints  # [sequences + 1]
    logit_rows: Ints  # the rows whose logits are wanted, which are the last ones of their sequences
    window_pages: Ints  # laid out as `pages`, with -1 outside the windows
    source_slots: Ints  # [sequences] the recurrent state before the first row; -1 for zeros
    row_slots: Ints  # [rows] where to save the recurrent state after this row; -1 for nowhere
    # A sequence's last rows may be drafts. Their updates are logged in the slot of the row before them, and the next
    # step first applies those that were accepted.
    num_replayed: Ints  # [sequences] updates to take from the source slot's log
    num_drafts: Ints  # [sequences]
    # For a draft head, which reads hidden states that earlier passes saved in a store of rows.
    hidden_sources: Ints  # [rows] -1 for the copy that the end of a page keeps
    hidden_targets: Ints  # one for each row that is saved
    head_strips: Ints  # the parts of the vocabulary that may be drafted; empty for all

    @classmethod
    def of(cls, *leading: Sequence[int], **named: Sequence[int]) -> "Batch":
        """Fields that are not given are empty."""
        fields = [*leading, *(named.get(name, ()) for name in cls._fields[len(leading) :])]
        return cls(*[np.array(field, np.int32) if len(field) else _NOTHING for field in fields])

    @classmethod
    def empty(cls) -> "Batch":
        return cls.of(row_starts=[0], page_starts=[0])
