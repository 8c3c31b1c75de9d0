"""Finds the quantized layers, and the scales of the KV cache, among a folder's tensors."""

import re
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

from braid.checkpoint.config import Config
from braid.checkpoint.formats import FLOATS
from braid.checkpoint.safetensors.packed import PackedLayer, ScaleRows
from braid.checkpoint.safetensors.packings import assemble
from braid.checkpoint.safetensors.schemes import Scheme, Schemes, read_schemes
from braid.checkpoint.safetensors.table import Names, TensorTable, TensorType
from braid.checkpoint.store import Stored
from braid.checkpoint.weight import Weight, deferred

# For FP8 scales that follow no grid. Takes the config, every layer's tensors by the last part of their names, and one
# layer's name. Returns None for a layer whose scales are ordinary.
FindScaleRows = Callable[[Config, Mapping[str, Mapping[str, Weight]], str], ScaleRows | None]

# The last parts of the names of a layer's tensors. Any one of the marks shows that the layer is packed.
_MARKS = {"qweight", "scales", "weight_packed", "weight_scale", "weight_scale_inv"}
_PARTS = _MARKS | {
    "weight",
    "qzeros",
    "g_idx",
    "weight_g_idx",
    "weight_zero_point",
    "weight_shape",
    "weight_global_scale",
    "weight_scale_2",
}

# Braid rounds activations in its own way, and never queries or probabilities.
_FOR_ACTIVATIONS = re.compile(r"\.((input|output|q|prob|act)_(global_)?scale|(input|output|[qkv])_zero_point)$")
_CACHE_SCALE = re.compile(r"(.*\.self_attn)\.(?:(?:attn\.|[kv]_proj\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)")
_STACK_SCALE = re.compile(r"(.*\.experts\.\w+_proj)_(scale(?:_inv)?)")

_Indices = dict[str, int]  # of tensors in the table, by a name or by the last part of one
_NONE = -1  # in place of an index or a number


class _Target(NamedTuple):
    """What a name stands for: either a plain tensor of the table, or a packed layer."""

    tensor_index: int = _NONE
    layer_number: int = _NONE


def gather_layers(
    source: str, config: Config, table: TensorTable, find_scale_rows: FindScaleRows
) -> Mapping[str, Stored]:
    """Returns the tensors with each quantized layer's as one `weight`, and cache scales as `k_scale` and `v_scale`."""
    loose, layers = _sort_tensors(table)
    targets = {name: _Target(tensor_index=index) for name, index in loose.items()}
    first_packed = None
    for number, (layer, parts) in enumerate(layers.items()):
        if _is_packed(table, parts):
            is_stack = table.names.find(layer) is not None  # stacked experts have no `.weight` in their name
            targets[layer if is_stack else f"{layer}.weight"] = _Target(layer_number=number)
            if first_packed is None:
                first_packed = layer
        else:
            for part, index in parts.items():
                targets[f"{layer}.{part}"] = _Target(tensor_index=index)

    example = "the model" if first_packed is None else first_packed
    schemes = read_schemes(config.section("quantization_config"), example)
    all_layers = _Layers(table, layers)
    packed = _PackedWeights(source, all_layers, schemes, partial(find_scale_rows, config, all_layers))
    return _Tensors(table, packed, targets)


def _sort_tensors(table: TensorTable) -> tuple[_Indices, dict[str, _Indices]]:
    """Returns the tensors that stand alone, and those that make up each layer's weight. Activations' are dropped."""
    loose: _Indices = {}
    layers: dict[str, _Indices] = defaultdict(dict)
    for index, name in enumerate(table.names):
        layer, _, part = name.rpartition(".")
        if part in _PARTS:
            layers[layer][part] = index
        elif match := _CACHE_SCALE.fullmatch(name):
            attention = match[1]
            side = match[2] or match[3]
            if side == "kv":  # a scale for one side outranks it
                loose.setdefault(f"{attention}.k_scale", index)
                loose.setdefault(f"{attention}.v_scale", index)
            else:
                loose[f"{attention}.{side}_scale"] = index
        elif (match := _STACK_SCALE.fullmatch(name)) and (codes := table.names.find(match[1])) is not None:
            layers[match[1]]["weight"] = codes
            layers[match[1]][f"weight_{match[2]}"] = index
        elif not _FOR_ACTIVATIONS.search(name):
            loose[name] = index
    return loose, layers


def _is_packed(table: TensorTable, parts: _Indices) -> bool:
    if not _MARKS.isdisjoint(parts):
        return True
    return any(table.types[index].format not in FLOATS for index in parts.values())


class _Layers(Mapping[str, Mapping[str, Weight]]):
    """Each layer's tensors by the last part of their names. A layer also has a number, which is its place here."""

    def __init__(self, table: TensorTable, layers: Mapping[str, _Indices]) -> None:
        self.names = Names(layers)
        self._table = table
        # The parts of all layers in a row. Those of layer `n` are at `bounds[n]:bounds[n + 1]`.
        self._bounds = array("q", accumulate(map(len, layers.values()), initial=0))
        self._parts = [sys.intern(part) for part in chain.from_iterable(layers.values())]  # equal ones are one object
        self._indices = array("q", chain.from_iterable(parts.values() for parts in layers.values()))

    def __getitem__(self, layer: str) -> Mapping[str, Weight]:
        number = self.names.find(layer)
        if number is None:
            raise KeyError(layer)
        return self.weights(number)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def weights(self, number: int) -> dict[str, Weight]:
        return {part: self._table.weight(index) for part, index in self._tensors(number)}

    def types(self, number: int) -> tuple[tuple[str, TensorType], ...]:
        return tuple((part, self._table.types[index]) for part, index in self._tensors(number))

    def _tensors(self, number: int) -> Iterator[tuple[str, int]]:
        span = slice(self._bounds[number], self._bounds[number + 1])
        return zip(self._parts[span], self._indices[span], strict=True)


class _PackedWeights:
    """Makes the weights of packed layers.

    Whether a layer is well formed, and what format it has, depends only on its scheme and on the types and shapes of
    its tensors. So one layer of each sort is put together to be checked, and any layer only once it is read.
    """

    def __init__(
        self, source: str, layers: _Layers, schemes: Schemes, find_scale_rows: Callable[[str], ScaleRows | None]
    ) -> None:
        self._source = source
        self._layers = layers
        self._schemes = schemes
        self._find_scale_rows = find_scale_rows
        self._known_schemes: list[Scheme | None] = [None] * len(layers)  # finding one may try many patterns
        self._distinct_schemes: dict[Scheme, Scheme] = {}
        self._examples: dict[Hashable, Weight] = {}

    def weight(self, number: int, shape: tuple[int, ...]) -> Weight:
        """Returns the weight of the layer with this number, or says why its tensors do not fit the shape."""
        layer = self._layers.names[number]
        scheme = self._scheme(number)
        scale_rows = self._find_scale_rows(layer)
        make = partial(self._assemble, number, shape, scale_rows)
        sort = (scheme, self._layers.types(number), shape, scale_rows is None)
        example = self._examples.get(sort)
        if example is None:
            example = make()
            self._examples[sort] = example
        return deferred(f"{layer}.weight", example, make)

    def _scheme(self, number: int) -> Scheme:
        scheme = self._known_schemes[number]
        if scheme is None:
            scheme = self._schemes(self._layers.names[number])
            scheme = self._distinct_schemes.setdefault(scheme, scheme)
            self._known_schemes[number] = scheme
        return scheme

    def _assemble(self, number: int, shape: tuple[int, ...], scale_rows: ScaleRows | None) -> Weight:
        layer = PackedLayer(
            source=self._source,
            name=self._layers.names[number],
            tensors=self._layers.weights(number),
            scheme=self._scheme(number),
            shape=shape,
            scale_rows=scale_rows,
        )
        return assemble(layer)


class _Tensors(Mapping[str, Stored]):
    """A folder's plain tensors and packed layers by name. Each is made anew whenever it is asked for."""

    def __init__(self, table: TensorTable, packed: _PackedWeights, targets: Mapping[str, _Target]) -> None:
        self._table = table
        self._packed = packed
        self._names = Names(targets)
        self._indices = array("q", (target.tensor_index for target in targets.values()))
        self._layer_numbers = array("q", (target.layer_number for target in targets.values()))

    def __getitem__(self, name: str) -> Stored:
        position = self._names.find(name)
        if position is None:
            raise KeyError(name)
        if self._indices[position] == _NONE:
            return partial(self._packed.weight, self._layer_numbers[position])
        return self._table.weight(self._indices[position])

    def __contains__(self, name: object) -> bool:
        return self._names.find(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
