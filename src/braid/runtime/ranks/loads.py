"""The counts of tokens that ranks report and that the balancer adds up."""

from dataclasses import dataclass

import numpy as np

from braid.ops.placement import ExpertPlacement, Numbers


@dataclass(frozen=True)
class ExpertLoad:
    """The tokens that one layer has sent to each of its experts, and to each rank that holds some."""

    # The experts' counts and then the ranks'. One array is quicker than two to send and to add, in every step.
    counts: Numbers
    num_experts: int

    @staticmethod
    def none(placement: ExpertPlacement) -> "ExpertLoad":
        """Returns a load of no tokens."""
        return ExpertLoad(np.zeros(placement.num_experts + placement.num_ranks, np.int64), placement.num_experts)

    @staticmethod
    def counted_by(placement: ExpertPlacement) -> "ExpertLoad":
        """Returns a copy of all that a placement has counted so far."""
        return ExpertLoad(np.concatenate([placement.expert_tokens, placement.rank_tokens]), placement.num_experts)

    @property
    def expert_tokens(self) -> Numbers:
        return self.counts[: self.num_experts]

    @property
    def rank_tokens(self) -> Numbers:
        return self.counts[self.num_experts :]

    def __add__(self, other: "ExpertLoad") -> "ExpertLoad":
        return ExpertLoad(self.counts + other.counts, self.num_experts)

    def __sub__(self, other: "ExpertLoad") -> "ExpertLoad":
        return ExpertLoad(self.counts - other.counts, self.num_experts)
