from dataclasses import dataclass, field

from braid.cache.tree import Checkpoint, Node


@dataclass(eq=False, slots=True)
class Lease:
    """What one running sequence holds."""

    path: list[Node]  # shared, and never written again
    pages: list[int]  # those of the path, then the sequence's own
    num_committed: int  # tokens whose state is in the cache for good
    salt: str = ""
    window_pages: list[int] = field(default_factory=list)  # by page, with -1 before `first_window_page`
    first_window_page: int = 0
    slot: int = -1  # the recurrent state; copied on write if a checkpoint has it too
    num_saved: int = 0  # the tokens in that state. The other committed ones were drafts, and are in the slot's log.
    num_sure: int = 0  # the tokens up to this step's drafts
    saves: dict[int, int] = field(default_factory=dict)  # the slot for the state after this many tokens, in this step
    wanted: dict[int, bool] = field(default_factory=dict)  # where to leave checkpoints, and whether each is a major one
    decode_start: int = 0  # after this many tokens, every page's end gets a checkpoint
    trailing: list[Checkpoint] = field(default_factory=list)  # the latest of those
