"""Measure a model's speed, alone or beside other engines. `braid bench serve` measures a server."""

import argparse
import json
import random
import sys
from collections import Counter, defaultdict
from typing import Any

from braid.backends import choose_backend
from braid.backends.native.kernels import load_kernels
from braid.backends.traffic import bytes_read
from braid.checkpoint import locate
from braid.cli.bench.profile import profile
from braid.cli.bench.rivals import Peer, Rivals
from braid.cli.bench.table import table
from braid.cli.bench.workloads import Speeds, Workload, draft_at_random
from braid.cli.flags import add_engine_flags, engine_options
from braid.config.options import Options
from braid.core import system
from braid.core import validation as check
from braid.errors import BraidError
from braid.frontend.llm import LLM
from braid.models import build_model, open_checkpoint
from braid.ops.sharding import RankLayout

_DEFAULTS = {"prefill": [512], "decode": [128], "depth": [4096], "sequences": [4, 16], "verify": [0]}
_MEANINGS = {
    "prefill": "prompt lengths",
    "decode": "tokens to decode; the first also serves the next three",
    "depth": "context lengths to decode after",
    "sequences": "sequences to decode together",
    "verify": "tokens in a step that checks drafts",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, meaning in _MEANINGS.items():
        default = " ".join(map(str, _DEFAULTS[name]))
        parser.add_argument(
            f"--{name}", type=int, nargs="+", metavar="N", help=f"{meaning} (default: {default}; 0: none)"
        )
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="of all the work, by turns (default: 5)")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="a llama-bench or llama-batched-bench, with its flags",
    )
    parser.add_argument("--profile", action="store_true", help="also give the time of each op, and its rates")
    parser.add_argument("--json", action="store_true", help="print every round's figures as JSON")
    add_engine_flags(parser)


def _workloads(parsed: argparse.Namespace, context: int) -> list[Workload]:
    """Default lengths shrink to fit a short context. Given ones never do."""
    room = {
        "prefill": context - 1,
        "decode": context // 4,
        "depth": context - context // 4 - 1,
    }
    sizes = {
        name: [check.integer(f"--{name}", size, 1) for size in given if size]
        if (given := getattr(parsed, name))
        else [min(size, room.get(name, size)) for size in default if size]
        for name, default in _DEFAULTS.items()
    }
    workloads = [Workload(prefill=size) for size in sizes["prefill"]] + [
        Workload(decode=size) for size in sizes["decode"]
    ]
    for decode in sizes["decode"][:1]:
        workloads += [Workload(decode=decode, depth=depth) for depth in sizes["depth"]]
        workloads += [Workload(decode=decode, num_sequences=count) for count in sizes["sequences"] if count > 1]
        workloads += [Workload(decode=decode, step_tokens=count) for count in sizes["verify"] if count > 1]
    if not workloads:
        raise BraidError("there is nothing to measure: --prefill and --decode are both 0")
    for workload in workloads:
        if workload.length > context:
            raise BraidError(f"{workload} needs {workload.length} tokens, but the context has {context}")
    return list(dict.fromkeys(workloads))


def run(parsed: argparse.Namespace) -> None:
    check.integer("--rounds", parsed.rounds, 1)
    peers = [Peer.parse(text) for text in parsed.peer]
    checkpoint = open_checkpoint(locate(parsed.model, parsed.revision), parsed.hf_overrides)
    checkpoint = checkpoint.quantized(Options(**engine_options(parsed)).quantization)
    if peers and checkpoint.metadata is None:
        raise BraidError("peers run the same file as Braid, so --peer needs a GGUF model")
    model = build_model(checkpoint, RankLayout())
    workloads = _workloads(parsed, parsed.max_model_len or model.context_length)
    num_drafts = max(workload.step_tokens for workload in workloads) - 1
    if num_drafts and "speculative_config" in engine_options(parsed):
        raise BraidError("--verify makes its own drafts, so it cannot go with --speculative-config")
    options: dict[str, Any] = {
        "max_model_len": max(workload.length for workload in workloads),
        "max_num_seqs": max(workload.num_sequences for workload in workloads),
        "enable_prefix_caching": False,
        "speculative_config": {"method": "ngram", "num_speculative_tokens": num_drafts},
    } | engine_options(parsed)
    num_threads = options.get("num_threads") or system.usable_cores()
    (instruction_set, kernels), rng = load_kernels(), random.Random(0)
    _, device = choose_backend(parsed.backend or "auto", parsed.device or "auto", bool(parsed.cpu_moe))
    on_cpu = not device.startswith("cuda")
    bandwidths: list[float] = []
    speeds: dict[Workload, dict[str, list[float]]] = {workload: defaultdict(list) for workload in workloads}
    counts = {workload: Counter[str]() for workload in workloads}
    rivals = Rivals(peers, checkpoint.path, num_threads)
    with LLM(checkpoint.path, **options) as llm:

        def prepare(work: Workload) -> Workload:
            if num_drafts:
                draft_at_random(llm, work.step_tokens - 1, model.vocab_size, rng)
            return work

        Workload(prefill=workloads[0].num_prompt_tokens).measure(llm, model.vocab_size, rng)  # warms up
        for number in range(parsed.rounds):
            print(f"round {number + 1} of {parsed.rounds}", file=sys.stderr)
            measured: dict[str, Speeds] = defaultdict(dict)  # by the peer's name; Braid has none
            bandwidths.append(kernels.measure_read_bandwidth(num_threads))
            for work in sorted(workloads, key=lambda work: not work.decode):  # a prefill may come with a decode
                if work not in measured[""]:
                    counts[work].subtract(_metrics(llm))
                    measured[""] |= prepare(work).measure(llm, model.vocab_size, rng)
                    counts[work].update(_metrics(llm))
                rivals.measure(work, measured)
                for name, figures in measured.items():
                    if work in figures:
                        speeds[work][name].append(figures[work])
            rivals.check(measured)
        profiles = {work: profile(llm, prepare(work), model.vocab_size, rng) for work in workloads if parsed.profile}
    report = {
        "model": checkpoint.path.name,
        "instruction_set": instruction_set,
        "num_threads": num_threads,
        "failures": list(rivals.failures.values()),
        "read_bytes_per_second": bandwidths,
        "results": [
            {
                "work": str(work),
                "tokens_per_second": figures.pop(""),
                "tokens_per_step": _tokens_per_step(counts[work]),
                "bytes_per_token": bytes_read(model, work.num_prompt_tokens + work.decode // 2)
                if on_cpu and work.decode and work.num_sequences == 1 and not counts[work]["spec_decode_num_drafts"]
                else None,
                "peers": {name: each for name, each in figures.items() if (name, work) not in rivals.failures},
                "profile": profiles.get(work),
            }
            for work, figures in speeds.items()
        ],
    }
    print(
        json.dumps(report, indent=1) if parsed.json else table(report, list(dict.fromkeys(peer.name for peer in peers)))
    )


def _metrics(llm: LLM) -> dict[str, int]:
    return {metric.name.removeprefix("braid:"): int(metric.value) for metric in llm.get_metrics()}


def _tokens_per_step(counts: Counter[str]) -> float | None:
    """Of one sequence in decoding. None if nothing was drafted."""
    if not counts["spec_decode_num_drafts"]:
        return None
    decoded = counts["generation_tokens"] - counts["request_success"]
    return decoded / (decoded - counts["spec_decode_num_accepted_tokens"])
