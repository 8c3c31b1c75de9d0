"""What a model's cached state costs, in bytes."""

from dataclasses import dataclass

from braid.core.arithmetic import ceil_div
from braid.core.batch import PAGE_TOKENS


def pages_for(num_tokens: int) -> int:
    """Returns the number of pages that hold this many tokens."""
    return ceil_div(num_tokens, PAGE_TOKENS)


@dataclass(frozen=True)
class Footprint:
    """The bytes of each kind of cache unit, which are 0 for a kind that the model lacks."""

    page_bytes: int
    window_page_bytes: int = 0
    slot_bytes: int = 0
    window: int = 0  # the keys that the widest window sees, the query's own included

    @property
    def unit_bytes(self) -> tuple[int, int, int]:
        """The sizes in the order of `Unit`."""
        return self.page_bytes, self.window_page_bytes, self.slot_bytes

    @property
    def is_hybrid(self) -> bool:
        """Whether the model has state that the pages of full attention do not hold."""
        return self.window_page_bytes > 0 or self.slot_bytes > 0

    def bytes_of(self, *, num_pages: int = 0, num_window_pages: int = 0, num_slots: int = 0) -> int:
        """Returns the total size of these units."""
        return num_pages * self.page_bytes + num_window_pages * self.window_page_bytes + num_slots * self.slot_bytes

    def first_window_page(self, position: int) -> int:
        """Returns the index of the first page that a query at this position sees in a window layer."""
        return max(position + 1 - self.window, 0) // PAGE_TOKENS

    def sequence_bytes(self, num_tokens: int, chunk: int = 1, num_slots: int = 1) -> int:
        """Returns the most that one sequence holds on its way to this length, in steps of up to `chunk` tokens."""
        num_pages = pages_for(num_tokens)
        # A step's queries see this many consecutive keys, and the first of them may be the last of its page.
        num_keys_seen = self.window + chunk - 1
        num_window_pages = min(num_pages, 1 + pages_for(num_keys_seen - 1))
        return self.bytes_of(num_pages=num_pages, num_window_pages=num_window_pages, num_slots=num_slots)

    def least_budget(self, num_tokens: int, chunk: int) -> int:
        """Returns a budget in which a lone sequence always finishes. It needs a second slot to leave a snapshot."""
        return self.sequence_bytes(num_tokens, chunk, num_slots=2)
