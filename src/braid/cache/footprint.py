"""What a model's state costs."""

from dataclasses import dataclass

from braid.core.batch import PAGE_TOKENS


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Footprint:
    """The bytes of each kind of unit, which are 0 for a kind that the model lacks."""

    page_bytes: int
    window_page_bytes: int = 0
    slot_bytes: int = 0
    window: int = 0  # the keys that the widest window sees, the query's own included

    @property
    def unit_bytes(self) -> tuple[int, int, int]:
        return self.page_bytes, self.window_page_bytes, self.slot_bytes

    @property
    def is_hybrid(self) -> bool:
        return bool(self.window_page_bytes or self.slot_bytes)

    def first_window_page(self, position: int) -> int:
        """The first page that a query at this position sees in a window layer."""
        return max(position + 1 - self.window, 0) // PAGE_TOKENS

    def sequence_bytes(self, num_tokens: int, chunk: int = 1, num_slots: int = 1) -> int:
        """The most that one sequence holds on its way to this length, in steps of up to `chunk` tokens."""
        num_window_pages = min(pages_for(num_tokens), pages_for(self.window + chunk - 2) + 1)
        return (
            pages_for(num_tokens) * self.page_bytes
            + num_window_pages * self.window_page_bytes
            + num_slots * self.slot_bytes
        )

    def least_budget(self, num_tokens: int, chunk: int) -> int:
        """With this, a sequence on its own always finishes. It needs a second slot to leave a checkpoint."""
        return self.sequence_bytes(num_tokens, chunk, num_slots=2)
