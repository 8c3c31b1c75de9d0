from dataclasses import dataclass

from braid.errors import BraidError


@dataclass(frozen=True)
class RankLayout:
    """One rank's place among those that share each layer. The default is a rank on its own."""

    tensor_rank: int = 0
    tensor_size: int = 1

    def share(self, count: int, what: str, unit: int = 1) -> range:
        """This rank's part of `count` things, each `unit` rows wide, as a range of rows."""
        if count % self.tensor_size:
            raise BraidError(f"{count} {what} cannot be divided among {self.tensor_size} ranks")
        size = count // self.tensor_size * unit
        return range(self.tensor_rank * size, (self.tensor_rank + 1) * size)
