"""The arithmetic of dividing a model among ranks: which heads, rows and layers each one gets."""

from dataclasses import dataclass, replace

from braid.core.arithmetic import ceil_div
from braid.errors import BraidError

# Where there is room, a cut falls on a multiple of this: a strip of the vocabulary, and the smallest quantized block.
_ALIGNMENT = 32
_MIN_ALIGNED_PART = 8 * _ALIGNMENT  # narrower parts are not aligned, since their sizes could then differ by much


class LayoutError(BraidError):
    """The model cannot be divided in this way."""


def divide(count: int, num_parts: int) -> list[range]:
    """Returns `range(count)` cut into consecutive parts, as evenly as can be, with the larger parts first."""
    size, num_larger = divmod(count, num_parts)
    parts = []
    start = 0
    for part in range(num_parts):
        stop = start + (size + 1 if part < num_larger else size)
        parts.append(range(start, stop))
        start = stop
    return parts


@dataclass(frozen=True)
class RankLayout:
    """One rank's place among all ranks. The default is a rank on its own.

    Each of `data_size` replicas is a pipeline of `pipeline_size` stages, and each stage has `tensor_size` ranks. Ranks
    are numbered in that order, so with 2 of each:

                    stage 0   stage 1
        replica 0    0  1      2  3
        replica 1    4  5      6  7
    """

    rank: int = 0
    tensor_size: int = 1
    pipeline_size: int = 1
    data_size: int = 1
    whole_experts: bool = False  # experts are dealt out among a stage's ranks in all replicas, instead of being cut
    num_redundant_experts: int = 0  # extra copies in each layer

    @property
    def size(self) -> int:
        """The number of ranks in all."""
        return self.data_size * self.pipeline_size * self.tensor_size

    @property
    def tensor_rank(self) -> int:
        """This rank's number within its stage."""
        return self.rank % self.tensor_size

    @property
    def stage(self) -> int:
        return (self.rank // self.tensor_size) % self.pipeline_size

    @property
    def replica(self) -> int:
        return self.rank // (self.tensor_size * self.pipeline_size)

    @property
    def spans_replicas(self) -> bool:
        """Whether replicas share experts, and so must take their steps together."""
        return self.whole_experts and self.data_size > 1

    def ranks(self, replica: int, stage: int) -> range:
        """Returns the ranks of one stage of one replica."""
        first = (replica * self.pipeline_size + stage) * self.tensor_size
        return range(first, first + self.tensor_size)

    def expert_ranks(self, stage: int) -> list[int]:
        """Returns the ranks of one stage in all replicas, among which its whole experts are dealt out."""
        return [rank for replica in range(self.data_size) for rank in self.ranks(replica, stage)]

    def within_stage(self) -> "RankLayout":
        """Returns the layout for layers that this replica's stage runs without any other rank."""
        return RankLayout(
            rank=self.tensor_rank,
            tensor_size=self.tensor_size,
            whole_experts=self.whole_experts and self.tensor_size > 1,
        )

    def of_rank(self, rank: int) -> "RankLayout":
        """Returns the same layout, as another rank sees it."""
        return replace(self, rank=rank)

    def heads(self, count: int, what: str) -> range:
        """Returns this rank's equal share of `count` heads. `what` names them if they cannot be divided equally."""
        if count % self.tensor_size != 0:
            raise LayoutError(f"{count} {what} cannot be divided among {self.tensor_size} ranks")
        return divide(count, self.tensor_size)[self.tensor_rank]

    def parts(self, count: int) -> list[range]:
        """Returns the part of `count` rows or columns that each rank of a stage gets."""
        if count < self.tensor_size:
            raise LayoutError(f"a width of {count} cannot be divided among {self.tensor_size} ranks")
        if count < _MIN_ALIGNED_PART * self.tensor_size:
            return divide(count, self.tensor_size)
        blocks_by_rank = divide(ceil_div(count, _ALIGNMENT), self.tensor_size)
        return [range(blocks.start * _ALIGNMENT, min(blocks.stop * _ALIGNMENT, count)) for blocks in blocks_by_rank]

    def layers(self, count: int) -> range:
        """Returns this stage's share of `count` layers. The last gets no more than any other, as it has the head."""
        if count < self.pipeline_size:
            raise LayoutError(f"{count} layers cannot fill {self.pipeline_size} stages")
        return divide(count, self.pipeline_size)[self.stage]
