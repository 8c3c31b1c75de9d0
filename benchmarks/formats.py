"""Times one matrix product in every format: GB/s at one token, and GOP/s at 128.

Formats take turns in each round. The matrices hold random codes, and are far larger than the processor's cache.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import gguf
import numpy as np

from braid import system
from braid.backends import create_backend
from braid.backends.native.kernels import load_kernels
from braid.batch import Batch
from braid.checkpoint import Weight
from braid.checkpoint.formats import E8M0, F16, F32, FLOATS, Format, Parts, gguf_format
from braid.ops import Linear

COLUMNS, SAMPLE_ROWS = 2048, 32


def all_formats() -> dict[str, Format]:
    known = gguf.GGMLQuantizationType.__members__
    formats = {name: gguf_format(known[name]) for name in load_kernels()[1].FORMATS if name in known}
    for bits, group in ((2, 32), (3, 128), (4, 32), (4, 128), (8, 128)):
        formats[f"INT{bits}, groups of {group}"] = Format(f"INT{bits}", 32, 4 * bits, F16, group)
    return formats | {
        "FP8, blocks of 128": Format("FP8", 1, 1, F32, 128),
        "MXFP8": Format("FP8", 1, 1, E8M0, 32),
        "MXFP4, safetensors": Format("FP4", 32, 16, E8M0, 32),
    }


def sample_rows(format: Format, rng: np.random.Generator) -> np.ndarray:
    """Scales are ordinary numbers: subnormal ones would slow some processors."""
    if format in FLOATS:
        values = rng.normal(size=(SAMPLE_ROWS, COLUMNS)).astype(np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[format.name]).view(np.uint8)
    if format.scale:
        rows = rng.integers(0, 256, (SAMPLE_ROWS, format.num_bytes(COLUMNS)), np.uint8)
        _, blocks, scales, zeros = format.split(rows, COLUMNS)
        return Parts(
            "bytes", blocks, np.full_like(scales, {1: 127, 2: 0x3C00, 4: 0x3F800000}[scales.itemsize]), zeros
        ).join()
    count = SAMPLE_ROWS * COLUMNS // format.block_weights
    blocks = rng.integers(0, 256, (40 * count, format.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(format.decode(blocks, format.block_weights)).max(-1)
    return blocks[(peaks > 1e-2) & (peaks < 1e3)][:count].reshape(SAMPLE_ROWS, -1)


def product(format: Format, num_rows: int, num_tokens: int, num_threads: int) -> Callable[[], float]:
    """A function that runs the product, and returns the seconds that it took."""
    rng = np.random.default_rng(0)
    rows, inputs = sample_rows(format, rng), sample_rows(F32, rng)
    weight = Weight("", format, (num_rows, COLUMNS), lambda start, stop: rows[np.arange(start, stop) % SAMPLE_ROWS])
    table = Weight("", F32, (SAMPLE_ROWS, COLUMNS), lambda start, stop: inputs[start:stop])
    forward = create_backend("native", "cpu", num_threads).compile(
        lambda ops, batch: ops.linear(ops.embed(table, batch, 1.0), Linear(weight))[0]
    )
    positions = np.arange(num_tokens)
    batch = Batch.of(positions % SAMPLE_ROWS, positions, [0, num_tokens], [0] * num_tokens, [0, num_tokens])

    def run() -> float:
        forward(batch)  # wakes the threads
        start = time.perf_counter()
        forward(batch)
        return time.perf_counter() - start

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all formats")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=system.usable_cores())
    parsed = parser.parse_args()
    formats = {
        name: each for name, each in all_formats().items() if not parsed.names or name.partition(",")[0] in parsed.names
    }
    rows = {name: 2**28 // format.num_bytes(COLUMNS) for name, format in formats.items()}
    runs = {
        name: (product(format, rows[name], 1, parsed.threads), product(format, 8192, parsed.tokens, parsed.threads))
        for name, format in formats.items()
    }
    rounds = [{name: (one(), many()) for name, (one, many) in runs.items()} for _ in range(parsed.rounds)]
    bandwidth = load_kernels()[1].measure_read_bandwidth(parsed.threads)
    print(f"{load_kernels()[0]}, {parsed.threads} threads. Memory reads at {bandwidth / 1e9:.1f} GB/s.\n")
    print(f"| Format | Bits a weight | GB/s, 1 token | Billion weights/s, 1 token | GOP/s, {parsed.tokens} tokens |")
    print("|---|---|---|---|---|")
    for name, format in formats.items():
        one, many = (median(each[name][which] for each in rounds) * 1e9 for which in range(2))
        size = format.num_bytes(COLUMNS)
        figures = (rows[name] * size / one, rows[name] * COLUMNS / one, 2 * 8192 * COLUMNS * parsed.tokens / many)
        print(f"| {name} | {8 * size / COLUMNS:.2f} | " + " | ".join(f"{each:.0f}" for each in figures) + " |")


if __name__ == "__main__":
    main()
