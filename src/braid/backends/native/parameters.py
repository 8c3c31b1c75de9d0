"""Weights as the kernels hold them: in their stored format and size, with rows interleaved."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from braid.checkpoint import Weight
from braid.checkpoint.formats import Format, Parts
from braid.errors import BraidError
from braid.ops import Linear, Mlp, Router

logger = logging.getLogger("braid")

_CHUNK_BYTES = 2**18  # read at a time, so that rows are interleaved while they are in the processor's cache
_TASK_BYTES = 2**23  # also the chunk of a layer that is put together from several tensors


def _codebook(name: str) -> list[int]:
    """The gguf package's, as csrc/formats/codebooks.h describes it."""
    import gguf.quants

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    levels = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    places = np.arange(levels.shape[1])
    return list((levels << (places % 4 * 8 + places // 4 * 4)).sum(1).tolist())


class Parameters:
    def __init__(self, kernels: Any, num_threads: int, numa_nodes: list[int]) -> None:
        self._kernels, self._num_threads = kernels, num_threads
        self._arena = kernels.Arena(numa_nodes)
        self._formats: dict[Format, Any] = {}
        self._matrices: dict[Weight, Any] = {}
        self._unread: list[Weight] = []
        self.mapped: set[Weight] = set()
        self.loaded_bytes = 0

    def check_format(self, weight: Weight) -> None:
        if weight.format.name not in self._kernels.FORMATS and weight.view:
            supported = ", ".join(self._kernels.FORMATS)
            raise BraidError(f"the tensor {weight.name} has the type {weight.format}; supported are {supported}")

    def _format(self, format: Format) -> Any:
        if format not in self._formats:
            codebook = _codebook(format.name) if self._kernels.FORMATS[format.name] else []
            scale = format.scale.name if format.scale else ""
            self._formats[format] = self._kernels.Format(format.name, scale, format.group, codebook)
        return self._formats[format]

    def _stored(self, parts: Parts) -> Any:
        return self._kernels.Stored(self._kernels.Packing[parts.packing], *parts[1:])

    def matrix(self, weight: Weight) -> Any:
        """Empty until `read_weights`."""
        if weight not in self._matrices:
            order = [] if (groups := weight.groups()) is None else np.argsort(groups, kind="stable").tolist()
            matrix = self._kernels.Matrix(self._format(weight.format), weight.num_rows, weight.num_columns, order)
            if weight in self.mapped and weight.view:
                matrix.map(self._stored(weight.view(0, weight.num_rows, True)))
            else:
                matrix.allocate(self._arena)
                self._unread.append(weight)
            self._matrices[weight] = matrix
        return self._matrices[weight]

    def vector(self, weight: Weight | None) -> list[float]:
        return weight.to_floats().ravel().tolist() if weight else []

    def linear(self, layer: Linear) -> Any:
        return self._kernels.Linear(self.matrix(layer.weight), self.vector(layer.bias), layer.scale)

    def mlp(self, mlp: Mlp) -> Any:
        layers = map(self.linear, (mlp.gate, mlp.up, mlp.down))
        return self._kernels.Mlp(*layers, self._kernels.Activation[mlp.activation])

    def forget(self, mlp: Mlp) -> None:
        """Its memory is free once no op uses it."""
        for layer in (mlp.gate, mlp.up, mlp.down):
            del self._matrices[layer.weight]

    def router(self, router: Router) -> Any:
        choice = (router.top_k, router.renormalize, router.sigmoid, self.vector(router.bias))
        return self._kernels.Router(*choice, router.num_groups, router.top_groups, router.scale)

    def read_weights(self) -> None:
        tasks: list[list[tuple[Weight, int, int]]] = []
        size = _TASK_BYTES
        for weight in self._unread:
            chunk = _TASK_BYTES if weight.format.scale and weight.view else _CHUNK_BYTES
            step = 32 * -(-chunk // (32 * weight.row_bytes))  # whole strips
            for start in range(0, weight.num_rows, step):
                if size >= _TASK_BYTES:
                    tasks.append([])
                    size = 0
                tasks[-1].append((weight, start, stop := min(start + step, weight.num_rows)))
                size += (stop - start) * weight.row_bytes
        if tasks and self._arena.is_misplaced():
            logger.warning("the system does not let the weights be spread over its NUMA nodes; decoding may be slower")
        self._unread = []
        with ThreadPoolExecutor(min(self._num_threads, 8)) as pool:
            for size in pool.map(self._fill, tasks):  # an error or an interrupt cancels the tasks that are left
                self.loaded_bytes += size

    def _fill(self, chunks: list[tuple[Weight, int, int]]) -> int:
        for weight, start, stop in chunks:
            if weight.format.scale and weight.view:  # the kernels transpose faster than NumPy does
                parts = weight.view(start, stop, False)
            else:
                parts = weight.format.split(weight.read(start, stop), weight.num_columns)
            self._matrices[weight].fill(start, self._stored(parts))
        return sum((stop - start) * weight.row_bytes for weight, start, stop in chunks)
