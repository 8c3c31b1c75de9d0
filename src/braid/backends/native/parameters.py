"""Weights as the kernels hold them: in their stored format and size, with rows interleaved."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from braid.checkpoint import Weight
from braid.ops import Linear, Mlp, Router

_CHUNK_BYTES = 2**18  # read at a time, so that rows are interleaved while they are in the processor's cache
_TASK_BYTES = 2**23


class Parameters:
    def __init__(self, kernels: Any, num_threads: int) -> None:
        self._kernels, self._num_threads = kernels, num_threads
        self._arena = kernels.Arena()
        self._matrices: dict[Weight, Any] = {}
        self._unread: list[Weight] = []

    def matrix(self, weight: Weight) -> Any:
        """Empty until `read_weights`."""
        if weight not in self._matrices:
            self._matrices[weight] = self._kernels.Matrix(
                self._arena, weight.format.name, weight.num_rows, weight.num_columns
            )
            self._unread.append(weight)
        return self._matrices[weight]

    def vector(self, weight: Weight | None) -> list[float]:
        return weight.to_floats().ravel().tolist() if weight else []

    def linear(self, layer: Linear) -> Any:
        return self._kernels.Linear(self.matrix(layer.weight), self.vector(layer.bias), layer.scale)

    def mlp(self, mlp: Mlp) -> Any:
        return self._kernels.Mlp(self.linear(mlp.gate), self.linear(mlp.up), self.linear(mlp.down))

    def router(self, router: Router) -> Any:
        choice = (router.top_k, router.renormalize, router.sigmoid, self.vector(router.bias))
        return self._kernels.Router(*choice, router.num_groups, router.top_groups, router.scale)

    def read_weights(self) -> None:
        tasks: list[list[tuple[Weight, int, int]]] = []
        size = _TASK_BYTES
        for weight in self._unread:
            step = 32 * -(-_CHUNK_BYTES // (32 * weight.row_bytes))  # whole panels
            for start in range(0, weight.num_rows, step):
                if size >= _TASK_BYTES:
                    tasks.append([])
                    size = 0
                tasks[-1].append((weight, start, min(start + step, weight.num_rows)))
                size += step * weight.row_bytes
        self._unread = []
        with ThreadPoolExecutor(min(self._num_threads, 8)) as pool:
            for _ in pool.map(self._fill, tasks):  # an error or an interrupt cancels the tasks that are left
                pass

    def _fill(self, chunks: list[tuple[Weight, int, int]]) -> None:
        for weight, start, stop in chunks:
            self._matrices[weight].fill(start, weight.read(start, stop))
