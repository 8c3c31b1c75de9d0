"""Measure a model's speed, alone or beside other engines. `braid bench serve` measures a server."""

import argparse
import json
import random
import sys
from collections import Counter, defaultdict
from typing import Any

from braid.backends import choose_backend
from braid.backends.native.kernels import load_kernels
from braid.backends.sizes import bytes_read
from braid.cli.bench.profile import profile
from braid.cli.bench.rivals import Rival, Rivals
from braid.cli.bench.table import table
from braid.cli.bench.workloads import Speeds, Workload, draft_at_random
from braid.cli.flags import add_engine_flags, engine_options
from braid.config.options import Options
from braid.core import system
from braid.core import validation as check
from braid.errors import BraidError
from braid.frontend.blocking import BlockingDriver
from braid.frontend.frontend import Frontend
from braid.models import build_model, fetch_checkpoint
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


def run(parsed: argparse.Namespace) -> None:
    """Checks all flags against the checkpoint's headers, and only then loads the model and measures it."""
    check.integer("--rounds", parsed.rounds, 1)
    programs = [Rival.parse(text) for text in parsed.peer]
    checkpoint = fetch_checkpoint(parsed.model, parsed.revision, parsed.hf_overrides)
    checkpoint = checkpoint.quantized(Options(**engine_options(parsed)).quantization)
    if programs and checkpoint.metadata is None:
        raise BraidError("peers run the same file as Braid, so --peer needs a GGUF model")
    model = build_model(checkpoint, RankLayout())
    workloads = _workloads(parsed, parsed.max_model_len or model.context_length)
    options = _options(parsed, workloads)
    num_threads = options.get("num_threads") or system.usable_cores()
    instruction_set, kernels = load_kernels()
    _, device = choose_backend(parsed.backend or "auto", parsed.device or "auto", bool(parsed.cpu_moe))
    rivals = Rivals(programs, checkpoint.path, num_threads)

    bandwidths = []
    with Frontend(checkpoint.path, options, BlockingDriver) as frontend:
        benchmark = _Benchmark(frontend, workloads, rivals)
        benchmark.warm_up()
        for number in range(1, parsed.rounds + 1):
            print(f"round {number} of {parsed.rounds}", file=sys.stderr)
            bandwidths.append(kernels.measure_read_bandwidth(num_threads))
            benchmark.run_round()
        profiles = benchmark.profiles() if parsed.profile else {}

    results = []
    for work in workloads:
        tokens_per_step = benchmark.tokens_per_step(work)
        is_plain_decode = work.decode > 0 and work.num_sequences == 1 and tokens_per_step is None
        bytes_per_token = None  # to set against the bandwidth of the CPU's memory
        if is_plain_decode and not device.startswith("cuda"):
            mean_context_length = work.num_prompt_tokens + work.decode // 2
            bytes_per_token = bytes_read(model, mean_context_length)
        results.append(
            {
                "work": str(work),
                "tokens_per_second": benchmark.speeds[work],
                "tokens_per_step": tokens_per_step,
                "bytes_per_token": bytes_per_token,
                "peers": rivals.speeds_at(work),
                "profile": profiles.get(work),
            }
        )
    report = {
        "model": checkpoint.path.name,
        "instruction_set": instruction_set,
        "num_threads": num_threads,
        "failures": list(rivals.failures.values()),
        "read_bytes_per_second": bandwidths,
        "results": results,
    }
    print(json.dumps(report, indent=1) if parsed.json else table(report, rivals.names))


class _Benchmark:
    """Measures Braid and its rivals by turns, so that the machine's drift affects all alike."""

    def __init__(self, frontend: Frontend[BlockingDriver], workloads: list[Workload], rivals: Rivals) -> None:
        self._frontend = frontend
        self._workloads = workloads
        self._rivals = rivals
        self._rng = random.Random(0)
        self._has_drafts = any(work.step_tokens > 1 for work in workloads)
        self._counts: dict[Workload, Counter[str]] = defaultdict(Counter)  # what each has added to the metrics
        self.speeds: dict[Workload, list[float]] = defaultdict(list)  # Braid's, one for each round

    def warm_up(self) -> None:
        Workload(prefill=self._workloads[0].num_prompt_tokens).measure(self._frontend, self._rng)

    def run_round(self) -> None:
        """Measures each workload once. Decodes come first, since one at depth also measures a prefill."""
        decodes = [work for work in self._workloads if work.decode]
        prefills = [work for work in self._workloads if not work.decode]
        measured: Speeds = {}
        for work in decodes + prefills:
            if work not in measured:
                self._counts[work].subtract(self._metrics())
                self._set_drafts(work)
                measured |= work.measure(self._frontend, self._rng)
                self._counts[work].update(self._metrics())
            self.speeds[work].append(measured[work])
            self._rivals.measure(work)
        self._rivals.end_round()

    def profiles(self) -> dict[Workload, list[dict[str, Any]]]:
        profiles = {}
        for work in self._workloads:
            self._set_drafts(work)
            profiles[work] = profile(self._frontend, work, self._rng)
        return profiles

    def tokens_per_step(self, work: Workload) -> float | None:
        """Returns the mean number of tokens that a step of decoding gave a sequence, or None if nothing was drafted."""
        counts = self._counts[work]
        if not counts["spec_decode_num_drafts"]:
            return None
        num_decoded = counts["generation_tokens"] - counts["request_success"]  # a first token comes with the prompt
        num_steps = num_decoded - counts["spec_decode_num_accepted_tokens"]
        return num_decoded / num_steps

    def _set_drafts(self, work: Workload) -> None:
        if self._has_drafts:
            draft_at_random(self._frontend, work.step_tokens - 1, self._rng)

    def _metrics(self) -> dict[str, int]:
        return {metric.name.removeprefix("braid:"): int(metric.value) for metric in self._frontend.metrics()}


def _sizes(parsed: argparse.Namespace, context_length: int) -> dict[str, list[int]]:
    """Returns the numbers of each flag, without zeros. Default lengths shrink to fit a short context."""
    decode_room = context_length // 4
    room = {"prefill": context_length - 1, "decode": decode_room, "depth": context_length - decode_room - 1}
    sizes = {}
    for name, defaults in _DEFAULTS.items():
        if given := getattr(parsed, name):
            sizes[name] = [check.integer(f"--{name}", size, 1) for size in given if size]
        else:
            sizes[name] = [min(size, room.get(name, size)) for size in defaults if size]
    return sizes


def _workloads(parsed: argparse.Namespace, context_length: int) -> list[Workload]:
    """Returns the work that the flags ask for, each once, in the order of the report."""
    sizes = _sizes(parsed, context_length)
    workloads = [Workload(prefill=size) for size in sizes["prefill"]]
    workloads += [Workload(decode=size) for size in sizes["decode"]]
    if sizes["decode"]:
        decode = sizes["decode"][0]
        workloads += [Workload(decode=decode, depth=depth) for depth in sizes["depth"]]
        workloads += [Workload(decode=decode, num_sequences=count) for count in sizes["sequences"] if count > 1]
        workloads += [Workload(decode=decode, step_tokens=count) for count in sizes["verify"] if count > 1]
    if not workloads:
        raise BraidError("there is nothing to measure: --prefill and --decode are both 0")
    for work in workloads:
        if work.length > context_length:
            raise BraidError(f"{work} needs {work.length} tokens, but the context has {context_length}")
    return list(dict.fromkeys(workloads))


def _options(parsed: argparse.Namespace, workloads: list[Workload]) -> dict[str, Any]:
    """Returns the engine's options: those of the flags, over defaults that just fit the work."""
    given = engine_options(parsed)
    num_drafts = max(work.step_tokens for work in workloads) - 1
    if num_drafts and "speculative_config" in given:
        raise BraidError("--verify makes its own drafts, so it cannot go with --speculative-config")
    defaults = {
        "max_model_len": max(work.length for work in workloads),
        "max_num_seqs": max(work.num_sequences for work in workloads),
        "enable_prefix_caching": False,
        "speculative_config": {"method": "ngram", "num_speculative_tokens": num_drafts},
    }
    return defaults | given
