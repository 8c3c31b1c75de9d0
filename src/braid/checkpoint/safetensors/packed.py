"""Turns the several tensors of a quantized safetensors layer into one weight, which stays quantized."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from braid.checkpoint.formats import AWQ_NIBBLES, E8M0, F32, FLOATS, Bytes, Format, Indices, Packing, Parts, read_bits
from braid.checkpoint.safetensors.schemes import SUPPORTED, Scheme
from braid.checkpoint.weight import Weight
from braid.errors import BraidError

logger = logging.getLogger("braid")

Rows = Callable[[int, int, bool], NDArray[Any]]  # of a part, with the arguments of `Weight.view`
ScaleRows = Callable[[Indices], NDArray[Any]]

_WIDTHS = (2, 3, 4, 8)


def stored_array(tensor: Weight, lasting: bool = False) -> NDArray[Any]:
    """A stored tensor where it lies, as [rows, columns] of unsigned integers."""
    assert tensor.view
    return tensor.view(0, tensor.num_rows, lasting).blocks.view(f"<u{tensor.format.block_bytes}")


def _by_row(tensor: Weight, size: int | None = None) -> Rows:
    return lambda start, stop, lasting: stored_array(tensor, lasting)[start:stop, :size]


def _by_column(tensor: Weight, size: int | None = None, step: int = 1) -> Rows:
    """For a transposed tensor, each of whose columns holds `step` rows."""
    return lambda start, stop, lasting: stored_array(tensor, lasting).T[start // step : stop // step, :size]


def _compact(zeros: Bytes) -> Bytes:
    """The zeros of a symmetric layer are all equal, and then take no memory."""
    return np.broadcast_to(zeros.flat[0], zeros.shape) if (zeros == zeros.flat[0]).all() else zeros


@dataclass(frozen=True)
class PackedLayer:
    source: str
    name: str
    tensors: Mapping[str, Weight]  # by the last part of their names
    scheme: Scheme
    shape: tuple[int, ...]  # which the model expects
    scale_rows: ScaleRows | None = None  # where FP8 scales follow no grid

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def num_columns(self) -> int:
        return self.shape[-1]

    @property
    def _codes_key(self) -> str:
        return "weight_packed" if "weight_packed" in self.tensors else "weight"

    def weight(self) -> Weight:
        if "qweight" in self.tensors:
            return self._gptq_or_awq()
        codes = self._tensor(self._codes_key)
        if "weight_global_scale" in self.tensors or "weight_scale_2" in self.tensors:
            raise self._unsupported("NVFP4")
        if codes.format.name in ("I32", "I8"):
            return self._compressed_integers(codes)
        if codes.format.name == "U8":
            return self._mxfp4(codes)
        if codes.format.name == "F8_E4M3" or codes.format in FLOATS:
            return self._fp8(codes)
        raise self._unsupported(f"weights of the type {codes.format}")

    def _error(self, problem: str) -> BraidError:
        return BraidError(f"{self.source}: the layer {self.name} {problem}")

    def _unsupported(self, what: str) -> BraidError:
        return self._error(f"has {what}; supported are {SUPPORTED}")

    def _tensor(self, key: str, *shape: int, types: tuple[str, ...] = ()) -> Weight:
        if key not in self.tensors:
            raise self._error(f"is quantized, but its tensor {key} is missing")
        tensor = self.tensors[key]
        if types and tensor.format.name not in types:
            raise self._unsupported(f"a {key} of the type {tensor.format}")
        if not math.prod(tensor.shape) or (shape and tensor.shape != shape):
            expected = f", but the config implies {list(shape)}" * bool(shape)
            raise self._error(f"has a {key} of the shape {list(tensor.shape)}{expected}; supported are {SUPPORTED}")
        return tensor

    def _check(self, bits: int, is_float: bool) -> None:
        scheme, kinds = self.scheme, {True: "floats", False: "integers", None: "numbers"}
        if scheme.bits not in (None, bits) or scheme.is_float not in (None, is_float):
            declared = f"{scheme.bits}-bit " * bool(scheme.bits) + kinds[scheme.is_float]
            raise self._unsupported(f"{bits}-bit {kinds[is_float]}, but the config says {declared}")
        if bits not in _WIDTHS:
            raise self._unsupported(f"{bits}-bit integers")

    def _stored_columns(self, size: int, bits: int | None) -> int:
        """Of rows that take `size` words of codes this wide. Some tools pad the last group."""
        group = max(self.scheme.group or 1, 1)
        padded = -(-self.num_columns // group) * group
        return padded if bits and padded * bits == 32 * size else self.num_columns

    def _bits(self, num_words: int) -> int:
        """Of a row's codes, which fill this many words."""
        declared = self.scheme.bits
        fits = declared and -(-self._stored_columns(num_words, declared) * declared // 32) == num_words
        return declared if declared and fits else num_words * 32 // self.num_columns

    def _group(self, num_groups: int) -> int:
        columns, group = self.num_columns, self.scheme.group
        if group is None:  # a last group that is shorter hides the size, which is then a power of two
            group = columns // num_groups if columns % num_groups == 0 else 2 ** (columns // num_groups).bit_length()
        group = columns if group < 0 else min(group, columns)
        if not group or -(-columns // group) != num_groups:
            raise self._unsupported(
                f"{num_groups} scales for {columns} columns, but the config's group size is {group}"
            )
        return group

    def _scale_tensor(self) -> tuple[Weight, Format]:
        key = next((key for key in ("scales", "weight_scale_inv") if key in self.tensors), "weight_scale")
        tensor = self._tensor(key, types=("F32", "F16", "BF16", "U8", "F8_E8M0"))
        return tensor, tensor.format if tensor.format in FLOATS else E8M0

    def _row_scales(self) -> tuple[Rows, Format, int]:
        """Scales for the tensor, for each row, or in a grid: their rows, their format, and the columns under each."""
        tensor, format = self._scale_tensor()
        count, per_matrix = math.prod(tensor.shape), math.prod(self.shape[-2:-1])
        num_groups = tensor.num_columns if len(tensor.shape) >= len(self.shape) else 1
        num_matrices, group = self.num_rows // per_matrix, self._group(num_groups)
        num_stored = count // num_groups // num_matrices  # rows of scales for each matrix
        height = per_matrix if num_stored == 1 else 1 if num_stored == per_matrix else self.scheme.block_rows
        if not self.scale_rows and -(-per_matrix // height) * num_matrices * num_groups != count:
            raise self._unsupported(f"scales of the shape {list(tensor.shape)} for weights of {list(self.shape)}")

        def rows(start: int, stop: int, lasting: bool) -> NDArray[Any]:
            if self.scale_rows:
                return self.scale_rows(np.arange(start, stop))
            if height == 1:
                return stored_array(tensor, lasting).reshape(-1, num_groups)[start:stop]
            matrices, within = np.divmod(np.arange(start, stop), per_matrix)
            return np.asarray(stored_array(tensor).reshape(-1, num_groups)[matrices * num_stored + within // height])

        return rows, format, group

    def _zeros(self, streams: Callable[[], NDArray[Any]], bits: int, is_awq: bool = False) -> Rows:
        """From a bit stream along the rows for each group."""

        def rows(start: int, stop: int, lasting: bool) -> Bytes:
            places = np.arange(start, stop)
            places = places // 8 * 8 + AWQ_NIBBLES[places % 8] if is_awq else places
            stored = read_bits(np.ascontiguousarray(streams()).view(np.uint8), bits, places)
            return _compact((stored.T + np.uint8(self.scheme.zero_shift)) & (2**bits - 1))  # a zero of 0 has wrapped

        return rows

    def _gptq_or_awq(self) -> Weight:
        rows, columns, is_awq = self.num_rows, self.num_columns, self.scheme.is_awq
        if is_awq is None:
            raise self._error("is packed, but the config does not say whether as GPTQ or as AWQ")
        codes = self._tensor("qweight", types=("I32",))
        if is_awq and rows % 8:
            raise self._unsupported(f"AWQ packing for {rows} outputs, which is no multiple of 8")
        bits = codes.num_columns * 32 // rows if is_awq else self._bits(codes.num_rows)
        self._check(bits, is_float=False)
        step_bits = 32 if is_awq else bits  # a column has a word of its own in AWQ
        stored_words = -(-self._stored_columns(codes.num_rows, step_bits) * step_bits // 32)
        self._tensor("qweight", stored_words, rows // 8 if is_awq else rows)
        scales, scale_format = self._scale_tensor()
        group = self._group(scales.num_rows)
        self._tensor("scales", scales.num_rows, rows)
        zeros = self._tensor("qzeros", scales.num_rows, -(-rows * bits // 32), types=("I32",))
        return self._weight(
            Format(f"INT{bits}", 32, 4 * bits, scale_format, group),
            "awq" if is_awq else "words",
            _by_column(codes, -(-columns * step_bits // 32), 8 if is_awq else 1),
            _by_column(scales),
            self._zeros(lambda: stored_array(zeros), bits, is_awq),
        )

    def _compressed_integers(self, codes: Weight) -> Weight:
        is_packed, stored_zeros = codes.format.name == "I32", self.tensors.get("weight_zero_point")
        bits = self._bits(codes.num_columns) if is_packed else 8
        self._check(bits if is_packed else self.scheme.bits or 8, is_float=False)
        size = -(-self.num_columns * bits // 32) if is_packed else self.num_columns
        stored_size = -(-self._stored_columns(codes.num_columns, bits) * bits // 32) if is_packed else size
        self._tensor(self._codes_key, *self.shape[:-1], stored_size)
        scales, scale_format, group = self._row_scales()
        format = Format(f"INT{bits}", 32, 4 * bits, scale_format, group)
        shape = (self.num_rows, format.num_groups(self.num_columns))

        def unpacked_zeros(start: int, stop: int, lasting: bool) -> Bytes:
            middle = np.uint8(2 ** (bits - 1))
            zeros = middle if stored_zeros is None else stored_array(stored_zeros).reshape(-1, shape[1]) + middle
            return _compact(np.broadcast_to(zeros, shape)[start:stop])

        zeros: Rows = unpacked_zeros
        if stored_zeros and stored_zeros.format.name == "I32":
            self._tensor("weight_zero_point", -(-shape[0] * bits // 32), shape[1])
            zeros = self._zeros(lambda: stored_array(stored_zeros).T, bits)
        elif stored_zeros:
            self._tensor(
                "weight_zero_point",
                *(shape if math.prod(stored_zeros.shape) > 1 or shape[1] > 1 else ()),
                types=("I8",),
            )
        return self._weight(format, "words" if is_packed else "signed", _by_row(codes, size), scales, zeros)

    def _mxfp4(self, codes: Weight) -> Weight:
        self._check(4, is_float=True)
        self._tensor(self._codes_key, *self.shape[:-1], -(-self.num_columns // 2))
        scales, scale_format, group = self._row_scales()
        return self._weight(Format("FP4", 32, 16, scale_format, group), "bytes", _by_row(codes), scales)

    def _fp8(self, codes: Weight) -> Weight:
        self._check(8, is_float=True)
        self._tensor("weight", *self.shape)
        scales, scale_format, group = self._row_scales()
        format = Format("FP8", 1, 1, scale_format, group)
        if codes.format not in FLOATS:
            return self._weight(format, "bytes", _by_row(codes), scales)

        def narrowed(start: int, stop: int, lasting: bool) -> Bytes:
            from ml_dtypes import float8_e4m3fn

            wide = codes.float_rows(start, stop)
            narrow = wide.astype(float8_e4m3fn)
            if not np.array_equal(narrow.astype(np.float32), wide):
                raise self._unsupported(f"FP8 scales, but its {codes.format} weights are not E4M3 numbers")
            return narrow.view(np.uint8)

        return replace(self._weight(format, "bytes", narrowed, scales), view=None)

    def _column_groups(self, format: Format) -> Callable[[], Indices | None]:
        key = "g_idx" if "g_idx" in self.tensors else "weight_g_idx"
        tensor = (
            self._tensor(key, self.num_columns, types=("I32",)) if key in self.tensors and format.has_zeros else None
        )

        @functools.cache
        def groups() -> Indices | None:
            if tensor is None:
                return None
            stored, in_order = tensor.read(0, 1).view(np.int32)[0], np.arange(self.num_columns) // format.group
            if np.array_equal(stored, in_order) or (stored == -1).all():  # -1: never set
                return None
            if not np.array_equal(np.sort(stored), in_order):
                raise self._unsupported(f"a {key} whose groups do not have {format.group} columns each")
            return np.asarray(stored)

        return groups

    def _weight(self, format: Format, packing: Packing, blocks: Rows, *extras: Rows) -> Weight:
        def view(start: int, stop: int, lasting: bool) -> Parts:
            return Parts(packing, *(part(start, stop, lasting) for part in (blocks, *extras)))

        def read(start: int, stop: int) -> Bytes:
            first, last = start // 8 * 8, min(stop + -stop % 8, self.num_rows)  # AWQ's rows come in eights
            parts = view(first, last, False)
            rows, size = parts.join()[start - first : stop - first], format.num_block_bytes(self.num_columns)
            padding = rows.shape[1] - format.num_bytes(self.num_columns)  # up to a whole word
            return np.delete(rows, slice(size, size + padding), axis=1) if padding else rows

        weight = Weight(f"{self.name}.weight", format, self.shape, read, view, self._column_groups(format))
        if self.num_columns % format.block_weights == format.group % format.block_weights == 0:
            return weight
        _warn_of_widening(self.source, str(format), format.group, self.num_columns)
        return weight.recode(F32, lambda values: values.view(np.uint8))


@functools.cache
def _warn_of_widening(source: str, format: str, group: int, num_columns: int) -> None:
    logger.warning(
        "%s: %s layers with groups of %d in %d columns are widened to float32, which is larger and slower; "
        "both numbers must be multiples of 32 for them to stay quantized",
        *(source, format, group, num_columns),
    )
