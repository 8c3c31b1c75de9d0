"""Where a hybrid model's prompt gets snapshots.

A later request can resume only at a snapshot, and each costs as much as thousands of tokens of keys. *Major* ones stand
where a return is likely, and *minor* ones where it is possible.
"""

from collections.abc import Set

from braid.core.arithmetic import round_down
from braid.core.batch import PAGE_TOKENS

_REPLY_OPENING_TOKENS = 8  # the most that a chat template is expected to drop from the end of an earlier prompt
_NUM_LAST_MESSAGES = 3  # whose ends get minor snapshots


def plan_snapshots(key_ids: list[int], *, num_cached: int, num_matched: int, turn_ends: Set[int]) -> dict[int, bool]:
    """Returns the ends of pages after `num_cached` that should get a snapshot, and for each whether it is major.

    Earlier requests had the first `num_matched` tokens too. The tokens in `turn_ends` close a message.
    """
    last_page = (len(key_ids) - 1) // PAGE_TOKENS
    message_ends = [index + 1 for index, token in enumerate(key_ids) if token in turn_ends]

    # With snapshots 1, 2, 4, ... pages from the end, a changed ending costs about twice its length at most.
    minor = [(last_page - 2**power) * PAGE_TOKENS for power in range(last_page.bit_length())]
    minor += message_ends[-_NUM_LAST_MESSAGES:]
    major = [
        last_page * PAGE_TOKENS,  # the same prompt again
        len(key_ids) - _REPLY_OPENING_TOKENS,  # the next turn, which may drop the opening of a reply's reasoning
        num_matched,  # requests branch here
        *message_ends[:1],  # the system prompt
    ]

    plan = {round_down(position, PAGE_TOKENS): False for position in minor}
    plan |= {round_down(position, PAGE_TOKENS): True for position in major}
    return {position: is_major for position, is_major in plan.items() if position > num_cached}
