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

NUM_COLUMNS = 2048
NUM_SAMPLE_ROWS = 32  # that are made at random; a matrix repeats them
DECODE_MATRIX_BYTES = 2**28  # of the matrix that one token is multiplied by
NUM_PREFILL_ROWS = 8192  # of the matrix that many tokens are multiplied by
BILLION = 1e9


def product_timer(format_name: str, num_rows: int, num_tokens: int, num_threads: int) -> Callable[[], float]:
    """Returns a function that runs the product, and returns the seconds that it took."""
    rng = np.random.default_rng(0)
    sample = random_weight(format_name, NUM_SAMPLE_ROWS, NUM_COLUMNS, rng)
    embeddings = random_weight("F32", NUM_SAMPLE_ROWS, NUM_COLUMNS, rng)
    sample_rows = sample.read(0, NUM_SAMPLE_ROWS)

    def read_rows(start: int, stop: int) -> np.ndarray:
        return sample_rows[np.arange(start, stop) % NUM_SAMPLE_ROWS]

    weight = Weight("", sample.format, (num_rows, NUM_COLUMNS), read_rows)
    backend = create_backend("native", Setup("cpu", num_threads))
    forward = backend.compile(lambda ops, batch: ops.linear(ops.embed(embeddings, batch, scale=1.0), Linear(weight))[0])
    positions = np.arange(num_tokens)
    batch = Batch.of(
        token_ids=positions % NUM_SAMPLE_ROWS,
        positions=positions,
        row_starts=[0, num_tokens],
        pages=[0] * num_tokens,
        page_starts=[0, num_tokens],
    )

    def run() -> float:
        forward(batch)  # wakes the threads
        start = time.perf_counter()
        forward(batch)
        return time.perf_counter() - start

    return run


class Trial:
    """The two products of one format, and their times."""

    def __init__(self, format_name: str, num_tokens: int, num_threads: int) -> None:
        self._format_name = format_name
        self._num_tokens = num_tokens
        self._row_bytes = FORMATS[format_name].num_bytes(NUM_COLUMNS)
        self._num_decode_rows = DECODE_MATRIX_BYTES // self._row_bytes
        self._decode = product_timer(format_name, self._num_decode_rows, num_tokens=1, num_threads=num_threads)
        self._prefill = product_timer(format_name, NUM_PREFILL_ROWS, num_tokens, num_threads)
        self._decode_seconds: list[float] = []
        self._prefill_seconds: list[float] = []

    def run_round(self) -> None:
        self._decode_seconds.append(self._decode())
        self._prefill_seconds.append(self._prefill())

    def table_row(self) -> str:
        """Returns the format's row of the table, from the median times."""
        bits_per_weight = 8 * self._row_bytes / NUM_COLUMNS
        rows_per_second = self._num_decode_rows / median(self._decode_seconds)
        num_operations = 2 * NUM_PREFILL_ROWS * NUM_COLUMNS * self._num_tokens  # a product and a sum for each weight
        rates = (
            rows_per_second * self._row_bytes,
            rows_per_second * NUM_COLUMNS,
            num_operations / median(self._prefill_seconds),
        )
        cells = [self._format_name, f"{bits_per_weight:.2f}", *(f"{rate / BILLION:.0f}" for rate in rates)]
        return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all formats")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=system.usable_cores())
    parsed = parser.parse_args()

    trials = [Trial(name, parsed.tokens, parsed.threads) for name in parsed.names or FORMATS]
    for _ in range(parsed.rounds):
        for trial in trials:
            trial.run_round()

    instruction_set, kernels = load_kernels()
    bandwidth = kernels.measure_read_bandwidth(parsed.threads)
    print(f"{instruction_set}, {parsed.threads} threads. Memory reads at {bandwidth / BILLION:.1f} GB/s.\n")
    print(f"| Format | Bits a weight | GB/s, 1 token | Billion weights/s, 1 token | GOP/s, {parsed.tokens} tokens |")
    print("|---|---|---|---|---|")
    for trial in trials:
        print(trial.table_row())


if __name__ == "__main__":
    main()
