"""Launches products: with one matrix, or with each choice's own expert."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from braid.backends.triton import kernels, tiles
from braid.backends.triton.kernels import IS_INTERPRETED, padded, product
from braid.backends.triton.weights import Encoding, Matrix
from braid.core.arithmetic import ceil_div

_TORCH_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LOOK_UP_TOKENS = 128 if IS_INTERPRETED else 4  # that one program takes
_LEAST_TILE_COLUMNS = 32  # a whole word of 1-bit codes, and a whole run of weights that are scaled alike


class _Tile(NamedTuple):
    """What one program of a product takes at a time."""

    tokens: int
    outputs: int
    columns: int


def _tile(encoding: Encoding, tokens: int) -> _Tile:
    """Returns the tile that has this many tokens.

    Few tokens get few outputs, so that there are programs enough to keep the memory busy.
    """
    if IS_INTERPRETED:
        columns = min(padded(encoding.width, _LEAST_TILE_COLUMNS), tiles.TILE_COLUMNS)
        return _Tile(tokens, outputs=256, columns=columns)
    if tokens == tiles.FEW_DOT_ROWS:
        tile = _Tile(tokens, outputs=32, columns=128)
    else:
        tile = _Tile(tokens, outputs=64, columns=64)
    if encoding.block_bytes:  # each weight is found by itself
        return tile._replace(columns=_LEAST_TILE_COLUMNS)
    return tile


def _torch_product(x: Tensor, matrix: Matrix, scale: float) -> Tensor:
    """Multiplies by a matrix of floats in PyTorch, with x rounded to the matrix's type."""
    weights = matrix.rows.view(_TORCH_TYPES[matrix.encoding.name])[:, : matrix.encoding.width]
    narrowed = x.to(weights.dtype)
    if x.device.type == "cpu" or weights.dtype == torch.float32:  # only CUDA can keep a narrow product's sums wide
        out = functional.linear(narrowed.float(), weights.float())
    else:
        out = torch.mm(narrowed, weights.T, out_dtype=torch.float32)
    if matrix.encoding.has_bias:
        out.add_(matrix.bias)
    if scale != 1:
        out.mul_(scale)
    return out


def multiply(x: Tensor, matrix: Matrix, scale: float) -> Tensor:
    """Returns scale * (matrix x + bias) for each row of x."""
    if matrix.encoding.name in _TORCH_TYPES:
        return _torch_product(x, matrix, scale)
    out = x.new_empty(len(x), matrix.height)
    tile = _tile(matrix.encoding, tiles.dot_rows(len(x)))
    kernels.launch(
        product.product,
        (ceil_div(len(x), tile.tokens), ceil_div(matrix.height, tile.outputs)),
        x=x,
        out=out,
        matrix=matrix.data,
        table=matrix.table,
        num_tokens=len(x),
        height=matrix.height,
        scale=scale,
        ENCODING=matrix.encoding,
        TILE_TOKENS=tile.tokens,
        TILE_OUTPUTS=tile.outputs,
        TILE_COLUMNS=tile.columns,
    )
    return out


def look_up(row_numbers: Tensor, matrix: Matrix, scale: float) -> Tensor:
    """Returns scale * these rows of the matrix, with zeros for a number that is outside it."""
    num_tokens = len(row_numbers)
    width = matrix.encoding.width
    out = torch.empty(num_tokens, width, dtype=torch.float32, device=row_numbers.device)
    kernels.launch(
        product.look_up,
        (ceil_div(num_tokens, _LOOK_UP_TOKENS), ceil_div(width, tiles.TILE_COLUMNS)),
        row_numbers=row_numbers,
        out=out,
        matrix=matrix.data,
        table=matrix.table,
        num_tokens=num_tokens,
        height=matrix.height,
        scale=scale,
        ENCODING=matrix.encoding,
        TILE_TOKENS=_LOOK_UP_TOKENS,
        TILE_COLUMNS=tiles.TILE_COLUMNS,
    )
    return out


class Schedule(NamedTuple):
    """The rows' choices of experts, in tiles of one expert each.

    Only the device knows how many tiles are needed, so there are as many as could be. Those that are left over belong
    to the expert after the last.
    """

    choices: Tensor  # the numbers of the choices, sorted by expert
    choice_starts: Tensor  # [experts + 1] where each expert's choices start among those
    tile_ends: Tensor  # [experts] the tiles of this expert and of all before it
    tile_experts: Tensor  # [tiles]
    choices_per_tile: int

    @classmethod
    def of(cls, chosen: Tensor, num_experts: int) -> "Schedule":
        """Makes the schedule of a flat list of experts' numbers."""
        choices_per_tile = tiles.dot_rows(len(chosen) / num_experts)
        sorted_experts, choices = chosen.sort(stable=True)
        expert_numbers = torch.arange(num_experts + 1, dtype=chosen.dtype, device=chosen.device)
        choice_starts = torch.searchsorted(sorted_experts, expert_numbers)
        tiles_by_expert = (choice_starts.diff() + choices_per_tile - 1) // choices_per_tile
        tile_ends = tiles_by_expert.cumsum(0)
        max_tiles = min(len(chosen), num_experts + len(chosen) // choices_per_tile)
        tile_numbers = torch.arange(max_tiles, device=chosen.device)
        return cls(
            choices=choices,
            choice_starts=choice_starts,
            tile_ends=tile_ends,
            tile_experts=torch.searchsorted(tile_ends, tile_numbers, right=True),
            choices_per_tile=choices_per_tile,
        )


class _Launch(NamedTuple):
    """The experts of a `MatrixStack` that have the same encoding, height and scale."""

    example: Matrix
    scale: float
    addresses: Tensor  # [experts + 1] 0 for the others


class MatrixStack:
    """One matrix of each expert, such as their gates, each with its scale."""

    def __init__(self, layers: Sequence[tuple[Matrix, float]]) -> None:
        self._matrices = [matrix for matrix, _ in layers]  # which keeps the addresses valid
        self._height = max(matrix.height for matrix in self._matrices)
        numbers_by_kind: dict[tuple[Encoding, int, float], list[int]] = {}
        for number, (matrix, scale) in enumerate(layers):
            numbers_by_kind.setdefault((matrix.encoding, matrix.height, scale), []).append(number)

        self._launches = []
        for numbers in numbers_by_kind.values():
            addresses = [0] * (len(layers) + 1)
            for number in numbers:
                addresses[number] = self._matrices[number].data.data_ptr()
            example, scale = layers[numbers[0]]
            self._launches.append(_Launch(example, scale, torch.tensor(addresses, device=example.data.device)))

    def multiply(self, x: Tensor, schedule: Schedule, choices_per_row: int) -> Tensor:
        """Returns a row of products for each choice. Beyond its own expert's height, a row is undefined."""
        out = x.new_empty(len(schedule.choices), self._height)
        for example, scale, addresses in self._launches:
            tile = _tile(example.encoding, schedule.choices_per_tile)
            kernels.launch(
                product.grouped_product,
                (len(schedule.tile_experts), ceil_div(example.height, tile.outputs)),
                x=x,
                out=out,
                addresses=addresses,
                table=example.table,
                choices=schedule.choices,
                choice_starts=schedule.choice_starts,
                tile_ends=schedule.tile_ends,
                tile_experts=schedule.tile_experts,
                choices_per_row=choices_per_row,
                x_stride=x.shape[1],
                out_stride=self._height,
                height=example.height,
                scale=scale,
                ENCODING=example.encoding,
                TILE_TOKENS=tile.tokens,
                TILE_OUTPUTS=tile.outputs,
                TILE_COLUMNS=tile.columns,
            )
        return out
