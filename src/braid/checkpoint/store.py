"""A checkpoint's weights by name, with an account of which ones a model took."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from braid.checkpoint.weight import Weight
from braid.errors import BraidError


@dataclass(frozen=True)
class WeightStore:
    source: str
    tensors: Mapping[str, Weight]
    stored_name: Callable[[str], str]  # from the name that a model asks for
    prefix: str = ""
    taken: dict[str, Weight] = field(default_factory=dict)  # shared by all scopes

    def scope(self, name: str) -> "WeightStore":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.stored_name(self.prefix + name) in self.tensors

    def take(self, name: str, *shape: int) -> Weight:
        stored = self.stored_name(self.prefix + name)
        if stored not in self.tensors:
            raise BraidError(f"{self.source}: the tensor {stored} is missing")
        weight = self.taken[stored] = self.tensors[stored]
        if weight.shape != shape:
            raise BraidError(
                f"{self.source}: the tensor {weight.name} has the shape {list(weight.shape)}, "
                f"but the config implies {list(shape)}"
            )
        return weight

    def check_all_taken(self) -> None:
        if unused := [name for name in self.tensors if name not in self.taken]:
            others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise BraidError(f"{self.source}: unexpected tensor {unused[0]}{others}, for which the model has no place")

    @property
    def num_bytes(self) -> int:
        return sum(weight.num_bytes for weight in self.taken.values())
