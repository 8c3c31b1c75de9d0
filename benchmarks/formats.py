"""Times one matrix product in every format: GB/s at one token, and GOP/s at 128.

Formats take turns in each round. The matrices hold random codes, and are far larger than the processor's cache.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import numpy as np

from braid.backends import Setup, create_backend
from braid.backends.native.kernels import load_kernels
from braid.checkpoint import Weight
from braid.conformance.weights import FORMATS, random_weight
from braid.core import system
from braid.core.batch import Batch
from braid.ops import Linear

COLUMNS, SAMPLE_ROWS = 2048, 32


def product(name: str, num_rows: int, num_tokens: int, num_threads: int) -> Callable[[], float]:
    """A function that runs the product, and returns the seconds that it took."""
    rng = np.random.default_rng(0)
    sample, table = (random_weight(each, SAMPLE_ROWS, COLUMNS, rng) for each in (name, "F32"))
    rows = sample.read(0, SAMPLE_ROWS)
    weight = Weight(
        "", sample.format, (num_rows, COLUMNS), lambda start, stop: rows[np.arange(start, stop) % SAMPLE_ROWS]
    )
    forward = create_backend("native", Setup("cpu", num_threads)).compile(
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
    formats = {name: FORMATS[name] for name in parsed.names or FORMATS}
    rows = {name: 2**28 // format.num_bytes(COLUMNS) for name, format in formats.items()}
    runs = {
        name: (product(name, rows[name], 1, parsed.threads), product(name, 8192, parsed.tokens, parsed.threads))
        for name in formats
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
