"""What the engine hands a backend for one step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 32

Ints = NDArray[np.int32]


class Batch(NamedTuple):
    """Consecutive tokens of several sequences, one row each. Prefill and decode differ only in their row counts.

    Sequence s has rows `row_starts[s]:row_starts[s + 1]` and the page table `pages[page_starts[s]:page_starts[s + 1]]`,
    whose entry i holds positions from `i * PAGE_TOKENS` on.
    """

    token_ids: Ints  # [rows]
    positions: Ints  # [rows]
    row_starts: Ints  # [sequences + 1]
    pages: Ints
    page_starts: Ints  # [sequences + 1]
    logit_rows: Ints  # the rows whose logits are wanted

    @classmethod
    def of(cls, *fields: list[int]) -> "Batch":
        return cls(*[np.array(field, np.int32) for field in fields])

    @classmethod
    def empty(cls) -> "Batch":
        return cls.of([], [], [0], [], [0], [])
