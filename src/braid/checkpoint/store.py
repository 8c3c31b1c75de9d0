"""A checkpoint's weights by name, with an account of which ones a model took."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from braid.checkpoint.formats import FLOATS, Bytes, Format, Indices
from braid.checkpoint.requantize import requantize
from braid.checkpoint.weight import Weight
from braid.core.stack import Stack
from braid.errors import BraidError

_MAX_TENSORS = 2**19

Stored = Weight | Callable[[tuple[int, ...]], Weight]  # a packed layer is put together once its shape is known


@dataclass(frozen=True)
class WeightStore:
    source: str
    tensors: Mapping[str, Stored]
    stored_name: Callable[[str], str]  # from the name that a model asks for
    other_parts: Mapping[str, tuple[str, ...]]  # what a model may leave, by the prefixes of its stored names
    assumed: Format | None = None  # with a bare config, every tensor is taken to exist in this format
    target: Format | None = None  # what float matrices are quantized to
    prefix: str = ""
    taken: dict[str, Weight] = field(default_factory=dict)  # shared by all scopes
    skipped: set[str] = field(default_factory=set)  # the same
    is_gguf: bool = False

    def scope(self, name: str) -> "WeightStore":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.stored_name(self.prefix + name) in self.tensors

    def has_module(self, name: str) -> bool:
        return f"{name}.weight" in self

    def is_packed(self) -> bool:
        return callable(self.tensors.get(self.stored_name(f"{self.prefix}weight")))

    def take(self, name: str, *shape: int) -> Weight:
        """Axes of length one may be stored or not."""
        stored = self.stored_name(self.prefix + name)
        if len(self.taken) >= _MAX_TENSORS:
            raise BraidError(f"{self.source}: the config implies more than {_MAX_TENSORS:,} tensors")
        weight = Weight(stored, self.assumed, shape, self._refuse_read) if self.assumed else self._find(stored, shape)
        self.taken[stored] = requantize(self.prefix + name, weight, self.target) if self.target else weight
        return self.taken[stored]

    def take_experts(self, module: str, count: int, *shape: int) -> Stack[tuple[Weight, Weight | None]]:
        """Takes the matrices of experts that are stored one by one, as `0.MODULE.weight`, `1.MODULE.weight`, ...

        Each comes with its bias, if it is a packed layer that has one. Every expert is checked now.
        """
        layers = []
        for number in range(count):
            layer = self.scope(f"{number}.{module}")
            weight = layer.take("weight", *shape)
            bias = layer.take("bias", shape[0]) if layer.is_packed() and "bias" in layer else None
            layers.append((weight, bias))
        return Stack.of(layers)

    def skip(self, name: str) -> None:
        """Accepts a tensor that the model does not need, if it is stored. It counts as neither taken nor left out."""
        self.skipped.add(self.stored_name(self.prefix + name))

    def num_parameters(self) -> int:
        """Counts the numbers in the weights that have been taken."""
        return sum(weight.num_rows * weight.num_columns for weight in self.taken.values())

    def take_numbers(self, name: str) -> Weight | None:
        """An optional tensor of any shape, as one row."""
        weight = self.tensors.get(self.stored_name(self.prefix + name))
        if not isinstance(weight, Weight):
            return None
        return self.take(name, *weight.shape).map(np.ravel, (weight.num_rows * weight.num_columns,))

    def take_integers(self, name: str) -> Indices | None:
        """An optional table, which is read at once."""
        weight = self.tensors.get(stored := self.stored_name(self.prefix + name))
        if not isinstance(weight, Weight):
            return None
        self.taken[stored] = replace(weight, view=None)
        data = weight.read(0, weight.num_rows)
        values = weight.to_floats() if weight.format in FLOATS else data.view(f"<i{weight.format.block_bytes}")
        return values.astype(np.int64).ravel()

    def _find(self, stored: str, shape: tuple[int, ...]) -> Weight:
        if stored not in self.tensors:
            raise BraidError(f"{self.source}: the tensor {stored} is missing")
        if callable(weight := self.tensors[stored]):
            return weight(shape)
        if weight.format.block_weights == 1 and weight.format not in FLOATS:
            raise BraidError(
                f"{self.source}: the tensor {weight.name} has the type {weight.format}; supported are F32, F16, BF16"
            )
        found, expected = ([size for size in each if size != 1] for each in (weight.shape, shape))
        if found != expected or weight.num_columns != math.prod(shape[-1:]):
            raise BraidError(
                f"{self.source}: the tensor {weight.name} has the shape {list(weight.shape)}, "
                f"but the config implies {list(shape)}"
            )
        return replace(weight, shape=shape)

    def _refuse_read(self, start: int, stop: int) -> Bytes:
        raise BraidError(f"{self.source} has no weights")

    def bytes_by_format(self) -> dict[str, int]:
        """Of what is taken, largest first."""
        sizes: Counter[str] = Counter()
        for weight in self.taken.values():
            sizes[str(weight.format)] += weight.num_bytes
        return dict(sizes.most_common())

    def left_out(self) -> str:
        """The other parts that are stored and not taken, in words."""
        unused = [name for name in self.tensors if name not in self.taken and name not in self.skipped]
        found = {
            part: [each for each in prefixes if any(name.startswith(each) for name in unused)]
            for part, prefixes in self.other_parts.items()
        }
        return ", ".join(
            f"{part} ({' '.join(f'{each}*' for each in prefixes)})" for part, prefixes in found.items() if prefixes
        )

    def has_part(self, part: str) -> bool:
        return any(name.startswith(self.other_parts.get(part, ())) for name in self.tensors)

    def check_all_taken(self, part: str | None = None) -> None:
        """Of one of the other parts, or else of the model itself."""
        prefixes = (
            self.other_parts[part] if part else tuple(each for listed in self.other_parts.values() for each in listed)
        )
        if unused := [
            name
            for name in self.tensors
            if name not in self.taken and name not in self.skipped and name.startswith(prefixes) == bool(part)
        ]:
            others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise BraidError(f"{self.source}: unexpected tensor {unused[0]}{others}, for which the model has no place")
