"""A checkpoint's weights by name, with an account of which ones a model took."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from braid.checkpoint.formats import Bytes, Format
from braid.checkpoint.weight import Weight
from braid.errors import BraidError


@dataclass(frozen=True)
class WeightStore:
    source: str
    tensors: Mapping[str, Weight]
    stored_name: Callable[[str], str]  # from the name that a model asks for
    other_parts: Mapping[str, tuple[str, ...]]  # what a model may leave, by the prefixes of its stored names
    assumed: Format | None = None  # with a bare config, every tensor is taken to exist in this format
    prefix: str = ""
    taken: dict[str, Weight] = field(default_factory=dict)  # shared by all scopes

    def scope(self, name: str) -> "WeightStore":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.stored_name(self.prefix + name) in self.tensors

    def has_module(self, name: str) -> bool:
        return f"{name}.weight" in self

    def take(self, name: str, *shape: int) -> Weight:
        """Axes of length one may be stored or not."""
        stored = self.stored_name(self.prefix + name)
        if self.assumed:
            return self.taken.setdefault(stored, Weight(stored, self.assumed, shape, self._refuse_read))
        if stored not in self.tensors:
            raise BraidError(f"{self.source}: the tensor {stored} is missing")
        weight = self.tensors[stored]
        if [size for size in weight.shape if size != 1] != [
            size for size in shape if size != 1
        ] or weight.num_columns != shape[-1]:
            raise BraidError(
                f"{self.source}: the tensor {weight.name} has the shape {list(weight.shape)}, "
                f"but the config implies {list(shape)}"
            )
        self.taken[stored] = replace(weight, shape=shape)
        return self.taken[stored]

    def _refuse_read(self, start: int, stop: int) -> Bytes:
        raise BraidError(f"{self.source} has no weights")

    def left_out(self) -> str:
        """The other parts that are stored and not taken, in words."""
        unused = [name for name in self.tensors if name not in self.taken]
        found = {
            part: [each for each in prefixes if any(name.startswith(each) for name in unused)]
            for part, prefixes in self.other_parts.items()
        }
        return ", ".join(
            f"{part} ({' '.join(f'{each}*' for each in prefixes)})" for part, prefixes in found.items() if prefixes
        )

    def check_all_taken(self) -> None:
        allowed = tuple(prefix for prefixes in self.other_parts.values() for prefix in prefixes)
        if unused := [name for name in self.tensors if name not in self.taken and not name.startswith(allowed)]:
            others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise BraidError(f"{self.source}: unexpected tensor {unused[0]}{others}, for which the model has no place")
