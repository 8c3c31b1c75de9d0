"""Compiles the Triton kernels for one architecture, with no GPU: python ahead_of_time.py 80

The published models' layers run on PyTorch's meta device, whose tensors have shapes and no contents. So a step that
read anything on the host would fail here. Each launch is compiled as Triton would compile it for those arguments.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from braid.backends import Setup
from braid.backends.triton import TritonBackend, kernels, products
from braid.backends.triton.kernels.sample import choose
from braid.backends.triton.ops import TritonOps
from braid.backends.triton.weights import Matrix
from braid.checkpoint import Checkpoint, Config, Weight, WeightStore
from braid.checkpoint.formats import BF16, F16, F32, Format
from braid.conformance.weights import FORMATS
from braid.core.batch import Batch, CacheSpec, Rows
from braid.models import build_model
from braid.ops import Hidden, KVState
from braid.ops.sharding import RankLayout

SHARED_MEMORY = {
    80: 99 * 1024,
    90: 227 * 1024,
}  # of a block; the first is that of consumer cards, and less than an A100's
TYPES = {torch.float32: "fp32", torch.float64: "fp64", torch.int32: "i32", torch.int64: "i64", torch.uint8: "u8"}
META = torch.device("meta")
SHAPES = json.loads((Path(__file__).parents[2] / "benchmarks/shapes.json").read_text())


class Compiler:
    def __init__(self, architecture):
        self.architecture, self.shared = architecture, {}

    def __call__(self, kernel, grid, *arguments, num_warps=4, **named):
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
        signature, constants, hints = {}, {}, {}
        for number, parameter in enumerate(kernel.params):
            name, value = parameter.name, given[parameter.name]
            if parameter.is_constexpr or value is None or (type(value) is int and value == 1):
                signature[name], constants[name] = "constexpr", value
                continue
            is_tensor = isinstance(value, torch.Tensor)
            signature[name] = "*" + TYPES[value.dtype] if is_tensor else "i32" if isinstance(value, int) else "fp32"
            if is_tensor or (isinstance(value, int) and value % 16 == 0):
                hints[number,] = [["tt.divisibility", 16]]
        if all(grid) and (key := (kernel.__name__, repr(constants))) not in self.shared:
            source, target = ASTSource(kernel, signature, constants, hints), GPUTarget("cuda", self.architecture, 32)
            self.shared[key] = triton.compile(source, target, {"num_warps": num_warps}).metadata.shared
            assert self.shared[key] <= SHARED_MEMORY[self.architecture], (key, self.shared[key])


class Store(WeightStore):
    def take(self, name, *shape):
        is_plain = len(shape) != 2 or self.prefix.endswith("gate.")
        return Weight(name, F32 if is_plain else self.assumed, shape, None)


def batch_of(num_sequences, num_rows, num_drafts):
    count, starts = num_sequences * num_rows, np.arange(num_sequences + 1)
    positions, zeros = np.tile(np.arange(num_rows), num_sequences), [0] * num_sequences
    logit_rows = range(count) if num_drafts else starts[1:] * num_rows - 1
    pages, slots, drafts = [0] * 16 * num_sequences, [0] * count, [num_drafts] * num_sequences
    return Batch.of(
        token_ids=slots,
        positions=positions,
        row_starts=starts * num_rows,
        logit_rows=logit_rows,
        pages=pages,
        page_starts=starts * 16,
        window_pages=pages,
        source_slots=zeros,
        row_slots=slots,
        num_replayed=zeros,
        num_drafts=drafts,
    )


def run(forward, states, batches, cache_type="auto"):
    backend = TritonBackend(Setup("meta", cache=CacheSpec(cache_type, 3, 16)))
    backend.allocate(states, [1, 1, 1])
    step = backend.compile(forward)
    for batch in batches:
        step(batch)


def main(architecture):
    kernels.launch = compiler = Compiler(architecture)
    Matrix._fill = lambda *_: None
    TritonOps.floats = lambda self, weight: torch.empty(weight.shape, device=META)
    batches = [batch_of(1, 512, 0), batch_of(16, 4, 3)]

    for name, format in (("qwen3next", Format("INT4", 32, 16, F16, 128)), ("mimo", FORMATS["FP8"])):
        config = Config(SHAPES[name], name)
        model = build_model(Checkpoint(Path(), config, Store("", {}, str, {}, format), config, None), RankLayout())
        run(model, model.states, batches)

    hidden, state = Hidden(4096, 3), KVState(4, 192, 128)

    def others(ops, batch):
        q, k, v = (
            ops.input(name, width, Rows.TOKENS, batch)
            for name, width in (("q", 64 * 192), ("k", 4 * 192), ("v", 4 * 128))
        )
        ops.save_hidden(ops.load_hidden(hidden, batch, 2), hidden, batch)
        return ops.attention(q, k, v, state, batch, 0.1)

    for cache_type in ("fp8", "int8"):
        run(others, [hidden, state], batches[1:], cache_type)

    x = torch.empty(16, 2048, device=META)
    for kind in ("gelu", "gelu_tanh"):
        TritonOps(META, "auto", None)._gate(x, x, kind)
    for format in FORMATS.values():
        weight = Weight(
            "", format, (512, 2048), None, groups=lambda format=format: [] if format.name == "INT3" else None
        )
        matrix = Matrix(weight, replace(weight, format=BF16) if format.has_zeros else None, META)
        products.Stack([(matrix, 0.5)]).multiply(x, products.Schedule.of(x[:, 0], 1), 8)
        if format.name in ("Q4_K", "Q6_K", "IQ4_XS"):
            products.multiply(x.repeat(32, 1), matrix, 0.5)
            products.look_up(x[:, 0].long(), matrix, 0.5)
    compiler(choose, (1,), x, x.double(), x.int(), 151936, 8192, num_warps=16)
    largest = {}
    for (name, _), size in compiler.shared.items():
        largest[name] = max(size, largest.get(name, 0))
    print(json.dumps({"variants": len(compiler.shared), "shared": largest}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
