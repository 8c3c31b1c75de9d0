"""Launches products: with one matrix, or with each choice's own expert."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from braid.backends.triton import kernels
from braid.backends.triton.kernels import product
from braid.backends.triton.weights import Encoding, Matrix

_TORCH_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def tile_rows(num_tokens: float) -> int:
    return 16 if num_tokens <= 32 else 64


def _tile(encoding: Encoding, rows: int) -> dict[str, Any]:
    """Few tokens get narrow tiles, so that there are programs enough to keep the memory busy."""
    if kernels.IS_INTERPRETED:  # whose time goes by the number of operations, whatever their size
        return {"M": rows, "N": 256, "K": min(kernels.padded(encoding.width, 32), 256)}
    return (
        {"M": rows, "N": 32, "K": 32 if encoding.block_bytes else 128}
        if rows == 16
        else {"M": rows, "N": 64, "K": 32 if encoding.block_bytes else 64}
    )


def _torch_product(x: Tensor, matrix: Matrix) -> Tensor:
    weights = matrix.rows.view(_TORCH_TYPES[matrix.encoding.name])[:, : matrix.encoding.width]
    narrowed = x.to(weights.dtype)
    if x.device.type == "cpu" or weights.dtype == torch.float32:  # only CUDA can keep a narrow product's sums wide
        out = functional.linear(narrowed.float(), weights.float())
    else:
        out = torch.mm(narrowed, weights.T, out_dtype=torch.float32)
    return out.add_(matrix.data[matrix.rows.numel() :].view(torch.float32)) if matrix.encoding.has_bias else out


def multiply(x: Tensor, matrix: Matrix, scale: float) -> Tensor:
    if matrix.encoding.name in _TORCH_TYPES:
        out = _torch_product(x, matrix)
        return out if scale == 1 else out.mul_(scale)
    out, tile = x.new_empty(len(x), matrix.height), _tile(matrix.encoding, tile_rows(len(x)))
    grid = -(-len(x) // tile["M"]), -(-matrix.height // tile["N"])
    arguments = x, out, matrix.data, matrix.table, len(x), matrix.height, scale, matrix.encoding
    kernels.launch(product.product, grid, *arguments, **tile)
    return out


def look_up(numbers: Tensor, matrix: Matrix, scale: float) -> Tensor:
    out = torch.empty(len(numbers), matrix.encoding.width, dtype=torch.float32, device=numbers.device)
    arguments = numbers, out, matrix.data, matrix.table, len(out), matrix.height, scale, matrix.encoding
    rows = 128 if kernels.IS_INTERPRETED else 4
    kernels.launch(product.look_up, (-(-len(out) // rows), -(-out.shape[1] // 256)), *arguments, M=rows, K=256)
    return out


class Schedule(NamedTuple):
    """Choices in tiles of one expert each. How many tiles are needed is known only on the device."""

    choices: Tensor
    choice_starts: Tensor
    tile_ends: Tensor
    tile_experts: Tensor
    rows: int  # in a tile

    @classmethod
    def of(cls, chosen: Tensor, num_experts: int) -> "Schedule":
        rows, (experts, choices) = tile_rows(len(chosen) / num_experts), chosen.sort(stable=True)
        starts = torch.searchsorted(experts, torch.arange(num_experts + 1, dtype=chosen.dtype, device=chosen.device))
        tile_ends = ((starts.diff() + rows - 1) // rows).cumsum(0)
        tiles = torch.arange(min(len(chosen), num_experts + len(chosen) // rows), device=chosen.device)
        return cls(choices, starts, tile_ends, torch.searchsorted(tile_ends, tiles, right=True), rows)


class Stack:
    """One layer of each expert. Those with the same encoding, height and scale share a launch."""

    def __init__(self, layers: Sequence[tuple[Matrix, float]]) -> None:
        self._layers, self.height = layers, max(matrix.height for matrix, _ in layers)
        addresses: dict[tuple[Encoding, int, float], tuple[Matrix, list[int]]] = {}
        for number, (matrix, scale) in enumerate(layers):
            if (kind := (matrix.encoding, matrix.height, scale)) not in addresses:
                addresses[kind] = matrix, [0] * (len(layers) + 1)
            addresses[kind][1][number] = matrix.data.data_ptr()
        self._kinds = [
            (matrix, scale, torch.tensor(table, device=matrix.data.device))
            for (_, _, scale), (matrix, table) in addresses.items()
        ]

    def multiply(self, x: Tensor, schedule: Schedule, choices_per_row: int) -> Tensor:
        """A row for each choice. Beyond its expert's height it is undefined."""
        out = x.new_empty(len(schedule.choices), self.height)
        for matrix, scale, addresses in self._kinds:
            tile = _tile(matrix.encoding, schedule.rows)
            grid = len(schedule.tile_experts), -(-matrix.height // tile["N"])
            sizes = choices_per_row, x.shape[1], self.height, matrix.height
            arguments = x, out, addresses, matrix.table, *schedule[:4], *sizes, scale, matrix.encoding
            kernels.launch(product.grouped_product, grid, *arguments, **tile)
        return out
