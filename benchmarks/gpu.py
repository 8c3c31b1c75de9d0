"""Times the triton backend's kernels beside the device's bandwidth and PyTorch, and the engine beside transformers.

The models have random weights and the published layers' shapes, but few layers and fewer experts.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional

from braid import LLM, SamplingParams
from braid.backends import Setup
from braid.backends.sizes import bytes_read
from braid.backends.triton import TritonBackend
from braid.backends.triton.steps import DeviceBatch, Shape
from braid.checkpoint import Weight
from braid.conformance.weights import FORMATS, floats, random_weight
from braid.core.batch import Batch
from braid.core.draw import Draw
from braid.ops import Conv, DeltaRule, Experts, KVState, Linear, Mlp, Norm, Rope, Router

DEVICE = torch.device(TritonBackend.default_device)
SHRINK = 1 if DEVICE.type == "cuda" else 16  # the interpreter only shows that this program runs
RNG = np.random.default_rng(0)

Run = Callable[[], Any]


def seconds(run: Run, as_graph: bool = True) -> float:
    """Of one run from a cold cache. A graph leaves out the cost of launching, as decoding does."""
    run()
    if DEVICE.type != "cuda":
        return wall_seconds(run)
    if as_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        run = graph.replay
    times, flush = [], torch.empty(2**27, dtype=torch.uint8, device=DEVICE)
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.zero_(), start.record(), run(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return median(times)


def wall_seconds(run: Run) -> float:
    """For a run that ends by reading its result."""
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def matrix(name: str, rows: int, columns: int) -> Weight:
    sample = random_weight(name, 32, columns, RNG)
    return replace(
        sample, shape=(rows, columns), read=lambda start, stop: sample.read(0, 32)[np.arange(start, stop) % 32]
    )


def kernels() -> Iterator[tuple[str, int, Run, Run | None]]:
    """Each with the bytes that it must move, and the nearest that PyTorch has, in 16 bits."""
    height, width, depth, vocabulary = 16384 // SHRINK**2, 4096 // SHRINK, 16384 // SHRINK, 151936 // SHRINK
    kv, conv = KVState(4, 192, 128), Conv(floats(RNG.normal(size=(2 * width, 4))))
    rule = DeltaRule(
        num_key_heads=16 // SHRINK,
        key_width=128,
        value_width=128,
        rates=(rates := floats(RNG.random(32 // SHRINK))),
        rate_biases=rates,
    )
    backend = TritonBackend(Setup())
    backend.allocate([kv, conv, rule], [depth // 32] * 3)
    ops, dense = backend.ops, normal(height, width, dtype=torch.bfloat16)

    for count in (1, 512 // SHRINK):
        x, pages, positions = normal(count, width), range(depth // 32), range(depth - count, depth)
        host = Batch.of(
            [0] * count, positions, [0, count], pages, [0, len(pages)], [], [], [0], [-1] * (count - 1) + [0], [0], [0]
        )
        batch = DeviceBatch.empty(Shape.of(host), DEVICE).fill(host, ops.state_cache)
        for unit in ops.state_cache._units.values():
            unit.zero_()
        for name in FORMATS if count == 1 else ("Q4_K", "INT4", "FP8"):
            layer = Linear(matrix(name, height, width))
            size = backend.weight_bytes(layer.weight)
            yield (
                f"{name}, {count} tokens",
                size,
                lambda: ops.linear(x, layer),
                lambda: functional.linear(x.bfloat16(), dense),
            )
            ops.matrices.clear()
        mlps = [
            Mlp(*(Linear(matrix("INT4", *shape)) for shape in [(512, width)] * 2 + [(width, 512)]))
            for _ in range(128 // SHRINK)
        ]
        experts, router, logits = Experts(mlps), Router(8, True), normal(count, len(mlps))
        routing, size = ops.route(logits, router), 3 * min(8 * count, len(mlps)) * mlps[0].up.weight.num_bytes
        yield (
            f"route, {count} tokens",
            logits.nbytes,
            lambda: ops.route(logits, router),
            lambda: logits.softmax(1).topk(8),
        )
        yield f"INT4 experts, {count} tokens", size, lambda: ops.experts(x, routing, experts), None
        qkv = [normal(count, size) for size in (64 * 192, 4 * 192, 4 * 128)]
        halves = [
            normal(1, 4, *shape, dtype=torch.float16) for shape in ((16 * count, 192), (depth, 192), (depth, 128))
        ]
        yield (
            f"attention at depth {depth}, {count} tokens",
            halves[1].nbytes + halves[2].nbytes,
            lambda: ops.attention(*qkv, kv, batch, 0.07),
            lambda: functional.scaled_dot_product_attention(*halves),
        )
        norm, rope, wide = (
            Norm(floats(np.ones(256)), 1e-6),
            Rope(256, RNG.random(32, np.float32)),
            normal(count, 2 * width),
        )
        yield (
            f"norm and RoPE, {count} tokens",
            2 * x.nbytes,
            lambda: ops.rope(x, rope, batch, norm),
            lambda: functional.rms_norm(x, [width]),
        )
        taps = ops.floats(conv.weight)[:, None]
        yield (
            f"convolution, {count} tokens",
            2 * wide.nbytes,
            lambda: ops.causal_conv(wide, conv, batch),
            lambda: functional.silu(functional.conv1d(wide.T[None], taps, padding=3, groups=len(taps))),
        )
        inputs = [normal(count, size // SHRINK) for size in (2048, 2048, 4096, 32, 32)]
        yield (
            f"delta rule, {count} tokens",
            2 * backend.unit_bytes(rule),
            lambda: ops.delta_rule(*inputs, rule, batch),
            None,
        )
    logits = normal(1, vocabulary)
    yield (
        "sampling with top-p",
        logits.nbytes,
        lambda: backend.sample(logits, [Draw(1.0, 0.9)]),
        lambda: logits.softmax(1).sort(),
    )


def race(name: str, shape: dict[str, Any], bandwidth: float) -> str:
    fewer = {"num_experts": 64} if name == "qwen3next" else {"n_routed_experts": 16}
    small = (
        {"hidden_size": 64, "vocab_size": 256, "intermediate_size": 64, "moe_intermediate_size": 32}
        if SHRINK > 1
        else {}
    )
    with DEVICE:
        config = transformers.AutoConfig.for_model(**shape | fewer | small)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt, count = RNG.integers(0, 256, 512 // SHRINK**2).tolist(), 64 // SHRINK // (1 + (SHRINK > 1))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        llm = LLM(
            folder, backend="triton", max_model_len=1024, kv_cache_memory_bytes=2**29, enable_prefix_caching=False
        )

    def ours(length: int) -> None:
        llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=length, ignore_eos=True))

    def theirs(length: int) -> None:
        model.generate(
            torch.tensor([prompt], device=DEVICE), do_sample=False, min_new_tokens=length, max_new_tokens=length
        ).tolist()

    rounds = [
        [[wall_seconds(lambda: run(length)) for length in (1, 1 + count)] for run in (ours, theirs)]
        for _ in range(6 if SHRINK == 1 else 1)
    ]
    prefill, whole = np.median(rounds[-5:], axis=0).T
    speed = count / (whole - prefill)
    size = bytes_read(llm._frontend.driver._tracker.engine.executor.model, len(prompt))
    cells = (
        f"{len(prompt) / prefill[0]:.0f} | {prefill[1] / prefill[0]:.1f} | {speed[0]:.0f} | {speed[0] / speed[1]:.1f}"
    )
    return f"| {name} | {cells} | {size * speed[0] / bandwidth:.0%} |"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    memory = normal(2**28 // SHRINK**2)
    bandwidth = memory.nbytes / seconds(memory.sum)
    print(f"{TritonBackend(Setup()).description}. Memory reads at {bandwidth / 1e9:.0f} GB/s.\n")
    print("| Kernel | Microseconds | Of the bandwidth | Times PyTorch's speed |\n|---|---|---|---|")
    for name, size, ours, theirs in kernels():
        taken = seconds(ours, as_graph=not name.startswith("sampling"))
        ratio = f"{seconds(theirs) / taken:.2f}" if theirs else ""
        print(f"| {name} | {taken * 1e6:.0f} | {size / taken / bandwidth:.0%} | {ratio} |", flush=True)
    print(
        "\n| Model, BF16 | Prefill | Times transformers | Decode | Times transformers | Of the bandwidth |\n"
        + "|---" * 6
        + "|"
    )
    for name, shape in json.loads(Path(__file__).with_name("shapes.json").read_text()).items():
        print(race(name, shape, bandwidth), flush=True)


if __name__ == "__main__":
    main()
