"""Finds a table of one layer's experts under which all ranks are about equally busy.

The arrays are those of `ExpertPlacement`: `experts` and `owners` give each copy's expert and rank. `loads` gives each
expert's tokens, which its copies share equally.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from braid.ops.placement import Numbers

_TOLERANCE = 1.03  # a rank this much above the mean is not worth a move, and nor is a smaller gain than this
_WORTHWHILE_SWAP = 0.999  # a swap must bring the busiest rank down to this fraction of its load
_VACANT = -1  # in a table, the place of a copy that has been given up


def rebalance(experts: Numbers, owners: Numbers, loads: Numbers) -> Numbers:
    """Returns a new expert for each copy, so that the ranks get about equal shares of these loads.

    It starts from the present table and changes little, since every change makes a rank read an expert.
    """
    num_ranks = int(owners[-1]) + 1
    num_redundant = len(experts) - len(loads)
    acceptable_load = _TOLERANCE * loads.sum() / num_ranks
    best_table = experts
    best_max_load = _rank_loads(experts, owners, loads).max()

    # More copies of a busy expert need not pack better: two fit two ranks, and three do not. So each further attempt
    # gives the busy experts one copy fewer.
    for num_wasted in range(min(num_ranks, num_redundant + 1)):
        if best_max_load <= acceptable_load:
            break
        num_copies = _count_copies(loads, num_useful=num_redundant - num_wasted, num_wasted=num_wasted)
        table = _change_copies(experts, owners, loads, num_copies)
        _swap_copies(table, owners, loads, acceptable_load)
        max_load = _rank_loads(table, owners, loads).max()
        if max_load <= max(acceptable_load, best_max_load / _TOLERANCE):
            best_table = table
            best_max_load = max_load
    return best_table


def _rank_loads(experts: Numbers, owners: Numbers, loads: Numbers) -> NDArray[Any]:
    """Returns the load of each rank under this table."""
    num_copies = np.bincount(experts)
    return np.bincount(owners, weights=loads[experts] / num_copies[experts])


def _count_copies(loads: Numbers, num_useful: int, num_wasted: int) -> Numbers:
    """Returns the number of copies for each expert, which is one and some of the redundant ones.

    Each useful copy goes to the expert whose copies are then busiest. The wasted ones go to the idlest expert.
    """
    num_copies = np.ones(len(loads), np.int64)
    for _ in range(num_useful):
        num_copies[np.argmax(loads / num_copies)] += 1
    num_copies[loads.argmin()] += num_wasted
    return num_copies


def _change_copies(experts: Numbers, owners: Numbers, loads: Numbers, num_copies: Numbers) -> Numbers:
    """Returns the table changed to have this many copies of each expert.

    Surplus copies are given up. The new ones go, busiest first, to the idlest rank that has a vacant place.
    """
    table = experts.copy()
    num_present = np.bincount(experts)
    for expert in np.flatnonzero(num_present > num_copies):
        copies = np.flatnonzero(table == expert)
        table[copies[num_copies[expert] :]] = _VACANT

    copy_loads = loads / num_copies  # by expert
    rank_loads: NDArray[Any] = np.bincount(owners, weights=np.where(table == _VACANT, 0, copy_loads[table]))
    num_missing = np.maximum(num_copies - num_present, 0)
    newcomers = np.repeat(np.arange(len(loads)), num_missing)
    for expert in newcomers[np.argsort(-copy_loads[newcomers], kind="stable")]:
        vacant = np.flatnonzero(table == _VACANT)
        copy = vacant[rank_loads[owners[vacant]].argmin()]
        table[copy] = expert
        rank_loads[owners[copy]] += copy_loads[expert]
    return table


def _swap_copies(table: Numbers, owners: Numbers, loads: Numbers, acceptable_load: float) -> None:
    """Swaps copies between the busiest rank and others, in place, until its load is acceptable or no swap helps."""
    copy_loads = loads / np.bincount(table)  # by expert
    while True:
        rank_loads = _rank_loads(table, owners, loads)
        max_load = rank_loads.max()
        if max_load <= acceptable_load:
            return
        # Both matrices have a row for each copy on the busiest rank, and a column for each copy to swap it with.
        candidates = np.flatnonzero(owners == rank_loads.argmax())
        moved_load = copy_loads[table[candidates], None] - copy_loads[table]
        larger_load = np.maximum(max_load - moved_load, rank_loads[owners] + moved_load)  # of the two ranks, after it
        if larger_load.min() > _WORTHWHILE_SWAP * max_load:
            return
        row, taken = np.unravel_index(larger_load.argmin(), larger_load.shape)
        given = candidates[row]
        table[[given, taken]] = table[[taken, given]]
