from dataclasses import dataclass, replace

from braid.errors import BraidError

_ALIGNMENT = 32  # of a cut, where there is room: a strip of the vocabulary, and the smallest quantized block


class LayoutError(BraidError):
    """The model cannot be divided in this way."""


def divide(count: int, num_parts: int) -> list[range]:
    """As evenly as can be, with the larger parts first."""
    size, rest = divmod(count, num_parts)
    return [range(part * size + min(part, rest), (part + 1) * size + min(part + 1, rest)) for part in range(num_parts)]


@dataclass(frozen=True)
class RankLayout:
    """One rank's place. Each of `data_size` replicas is a pipeline, whose stages each have `tensor_size` ranks. Ranks
    are numbered in that order. The default is a rank on its own."""

    rank: int = 0
    tensor_size: int = 1
    pipeline_size: int = 1
    data_size: int = 1
    whole_experts: bool = False  # dealt out among a stage's ranks in all replicas, instead of being cut
    num_redundant_experts: int = 0

    @property
    def size(self) -> int:
        return self.data_size * self.pipeline_size * self.tensor_size

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_size

    @property
    def stage(self) -> int:
        return self.rank // self.tensor_size % self.pipeline_size

    @property
    def replica(self) -> int:
        return self.rank // (self.tensor_size * self.pipeline_size)

    @property
    def spans_replicas(self) -> bool:
        """Whether replicas share experts, and so must take their steps together."""
        return self.whole_experts and self.data_size > 1

    def ranks(self, replica: int, stage: int) -> range:
        first = (replica * self.pipeline_size + stage) * self.tensor_size
        return range(first, first + self.tensor_size)

    def expert_ranks(self, stage: int) -> list[int]:
        return [rank for replica in range(self.data_size) for rank in self.ranks(replica, stage)]

    def within_stage(self) -> "RankLayout":
        """For layers that this replica's stage runs without any other rank."""
        return RankLayout(self.tensor_rank, self.tensor_size, whole_experts=self.whole_experts and self.tensor_size > 1)

    def of_rank(self, rank: int) -> "RankLayout":
        return replace(self, rank=rank)

    def heads(self, count: int, what: str) -> range:
        """This rank's, of an equal share for each."""
        if count % self.tensor_size:
            raise LayoutError(f"{count} {what} cannot be divided among {self.tensor_size} ranks")
        return divide(count, self.tensor_size)[self.tensor_rank]

    def parts(self, count: int) -> list[range]:
        """Of this many rows or columns, for each rank of the stage."""
        if count < self.tensor_size:
            raise LayoutError(f"a width of {count} cannot be divided among {self.tensor_size} ranks")
        is_roomy = count >= 8 * _ALIGNMENT * self.tensor_size  # or aligned parts could differ by much
        unit = _ALIGNMENT if is_roomy else 1
        return [
            range(part.start * unit, min(part.stop * unit, count))
            for part in divide(-(-count // unit), self.tensor_size)
        ]

    def layers(self, count: int) -> range:
        """This stage's. The last stage gets no more than any other, since it has the output head too."""
        if count < self.pipeline_size:
            raise LayoutError(f"{count} layers cannot fill {self.pipeline_size} stages")
        return divide(count, self.pipeline_size)[self.stage]
