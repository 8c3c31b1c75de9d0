"""Where a hybrid model's prompt gets checkpoints.

A later request can resume only at one, and each costs as much as thousands of tokens of keys. *Major* ones stand
where a return is likely, and *minor* ones where it is possible.
"""

from collections.abc import Set

from braid.core.batch import PAGE_TOKENS


def plan_checkpoints(token_ids: list[int], num_cached: int, num_matched: int, turn_ends: Set[int]) -> dict[int, bool]:
    """Positions after `num_cached`, and whether each is major. Earlier requests had the first `num_matched` tokens."""
    last_page = (len(token_ids) - 1) // PAGE_TOKENS
    ends = [index + 1 for index, token in enumerate(token_ids) if token in turn_ends]
    # With rungs 1, 2, 4, ... pages from the end, a changed ending costs about twice its length at most.
    minor = [(last_page - 2**rung) * PAGE_TOKENS for rung in range(last_page.bit_length())] + ends[-3:]
    major = [
        last_page * PAGE_TOKENS,  # the same prompt again
        len(token_ids) - 8,  # the next turn, whose template may drop the opening of a reply's reasoning
        num_matched,  # requests branch here
        *ends[:1],  # the system prompt
    ]
    return {
        position // PAGE_TOKENS * PAGE_TOKENS: is_major
        for is_major, positions in ((False, minor), (True, major))
        for position in positions
        if position >= num_cached + PAGE_TOKENS
    }
