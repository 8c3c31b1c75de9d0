"""Measure a model's speed, alone or beside other engines. `braid bench serve` measures a server."""

import argparse
import json
import random
import sys
from collections import Counter, defaultdict
from statistics import median
from typing import Any

from braid import system
from braid import validation as check
from braid.backends.native.kernels import load_kernels
from braid.backends.traffic import bytes_read
from braid.checkpoint import locate, open_checkpoint
from braid.cli.flags import add_engine_flags, engine_options
from braid.cli.peers import Peer
from braid.cli.profile import profile, profile_rows
from braid.cli.workloads import Workload
from braid.errors import BraidError
from braid.llm import LLM
from braid.models import build_model
from braid.options import Options
from braid.parallel import RankLayout

_DEFAULTS = {"prefill": [512], "decode": [128], "depth": [4096], "sequences": [4, 16]}
_MEANINGS = {
    "prefill": "prompt lengths",
    "decode": "tokens to decode; the first also serves --depth and --sequences",
    "depth": "context lengths to decode after",
    "sequences": "sequences to decode together",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, meaning in _MEANINGS.items():
        default = " ".join(map(str, _DEFAULTS[name]))
        parser.add_argument(
            f"--{name}", type=int, nargs="+", metavar="N", help=f"{meaning} (default: {default}; 0: none)"
        )
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="of all the work, by turns (default: 5)")
    parser.add_argument(
        "--peer", action="append", default=[], metavar="NAME=COMMAND", help="a llama-bench, with its flags"
    )
    parser.add_argument("--profile", action="store_true", help="also give the time of each op, and its rates")
    parser.add_argument("--json", action="store_true", help="print every round's figures as JSON")
    add_engine_flags(parser)


def _workloads(parsed: argparse.Namespace, context: int) -> list[Workload]:
    """Default lengths shrink to fit a short context. Given ones never do."""
    room = {"prefill": context - 1, "decode": context // 4, "depth": context - context // 4 - 1, "sequences": 2**16}
    sizes = {
        name: [check.integer(f"--{name}", size, 1) for size in given if size]
        if (given := getattr(parsed, name))
        else [min(size, room[name]) for size in default]
        for name, default in _DEFAULTS.items()
    }
    workloads = [Workload(prefill=size) for size in sizes["prefill"]] + [
        Workload(decode=size) for size in sizes["decode"]
    ]
    for decode in sizes["decode"][:1]:
        workloads += [Workload(decode=decode, depth=depth) for depth in sizes["depth"]]
        workloads += [Workload(decode=decode, num_sequences=count) for count in sizes["sequences"] if count > 1]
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
    options: dict[str, Any] = {
        "num_threads": system.usable_cores(),
        "max_model_len": max(workload.length for workload in workloads),
        "max_num_seqs": max(workload.num_sequences for workload in workloads),
        "enable_prefix_caching": False,
        "speculative_config": {"num_speculative_tokens": 0},
    } | engine_options(parsed)
    num_threads, (instruction_set, kernels), rng = options["num_threads"], load_kernels(), random.Random(0)
    bandwidths: list[float] = []
    speeds: dict[Workload, dict[str, list[float]]] = {workload: defaultdict(list) for workload in workloads}
    counts = {workload: Counter[str]() for workload in workloads}
    with LLM(checkpoint.path, **options) as llm:
        Workload(prefill=workloads[0].num_prompt_tokens).speed(llm, model.vocab_size, rng)  # warms up
        for number in range(parsed.rounds):
            print(f"round {number + 1} of {parsed.rounds}", file=sys.stderr)
            bandwidths.append(kernels.measure_read_bandwidth(num_threads))
            for work in workloads:
                counts[work].subtract(_metrics(llm))
                speeds[work][""].append(work.speed(llm, model.vocab_size, rng))
                counts[work].update(_metrics(llm))
                for peer in peers if work.num_sequences == 1 else ():
                    speeds[work][peer.name].append(
                        peer.speed(checkpoint.path, num_threads, work.prefill, work.decode, work.depth)
                    )
        profiles = {work: profile(llm, work, model.vocab_size, rng) for work in workloads if parsed.profile}
    report = {
        "model": checkpoint.path.name,
        "instruction_set": instruction_set,
        "num_threads": num_threads,
        "read_bytes_per_second": bandwidths,
        "results": [
            {
                "work": str(work),
                "tokens_per_second": figures.pop(""),
                "tokens_per_step": _tokens_per_step(counts[work]),
                "bytes_per_token": bytes_read(model, work.num_prompt_tokens + work.decode // 2)
                if work.decode and work.num_sequences == 1 and not counts[work]["spec_decode_num_drafts"]
                else None,
                "peers": figures,
                "profile": profiles.get(work),
            }
            for work, figures in speeds.items()
        ],
    }
    print(json.dumps(report, indent=1) if parsed.json else _table(report, [peer.name for peer in peers]))


def _metrics(llm: LLM) -> dict[str, int]:
    return {metric.name.removeprefix("braid:"): int(metric.value) for metric in llm.get_metrics()}


def _tokens_per_step(counts: Counter[str]) -> float | None:
    """Of one sequence in decoding. None if nothing was drafted."""
    if not counts["spec_decode_num_drafts"]:
        return None
    decoded = counts["generation_tokens"] - counts["request_success"]
    return decoded / (decoded - counts["spec_decode_num_accepted_tokens"])


def _spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def _table(report: dict[str, Any], peers: list[str]) -> str:
    bandwidths = report["read_bytes_per_second"]
    rows = [["work", "tokens/s", "of bandwidth", *(title for name in peers for title in (name, "ratio"))]]
    for result in report["results"]:
        ours, size = result["tokens_per_second"], result["bytes_per_token"]
        share = (
            f"{median(size * speed / limit for speed, limit in zip(ours, bandwidths, strict=True)):.0%}" if size else ""
        )
        rows.append([result["work"], _spread(ours, 1), share])
        for theirs in map(result["peers"].get, peers):
            ratios = [a / b for a, b in zip(ours, theirs or ours, strict=True)]
            rows[-1] += [f"{median(theirs):.1f}", _spread(ratios, 2)] if theirs else ["", ""]
    if any(result["tokens_per_step"] for result in report["results"]):
        for row, cell in zip(
            rows, ["tokens a step", *(f"{each['tokens_per_step'] or 1:.2f}" for each in report["results"])], strict=True
        ):
            row.insert(2, cell)
    heading = f"{report['model']}, {report['instruction_set']}, {report['num_threads']} threads. "
    heading += f"Memory reads at {_spread([each / 1e9 for each in bandwidths], 1)} GB/s. "
    heading += f"Median and range of {len(bandwidths)} rounds."
    profiles = [
        f"{each['work']}\n\n{_markdown(profile_rows(each['profile']))}" for each in report["results"] if each["profile"]
    ]
    return "\n\n".join([heading, _markdown(rows), *profiles])


def _markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in lines)
