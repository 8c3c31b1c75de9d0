"""Describe a model, and say whether it fits this machine, without loading its weights."""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from braid.cache import pages_for
from braid.checkpoint import locate
from braid.cli.flags import add_engine_flags, engine_options
from braid.config.options import Options
from braid.core.batch import PAGE_TOKENS, Unit
from braid.core.system import format_bytes
from braid.errors import BraidError
from braid.models import open_checkpoint
from braid.ops import KVState
from braid.ops.sharding import RankLayout
from braid.runtime.budget import footprint_of
from braid.runtime.plan import Plan
from braid.runtime.worker import Needs, Worker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print exact figures as JSON")
    add_engine_flags(parser)


def run(parsed: argparse.Namespace) -> None:
    options = Options(**engine_options(parsed))
    with tempfile.TemporaryDirectory() as scratch:
        path = locate(parsed.model, options.revision, headers_into=Path(scratch))
        facts = _facts(Plan(open_checkpoint(path, options.hf_overrides, allow_bare=True), options))
    print(json.dumps(facts, indent=1) if parsed.json else _prose(facts))


def _needs(plan: Plan) -> list[Needs]:
    """Of each rank. Working one out takes seconds. In a stage the larger shares come first, so the ranks between two
    equal ones are taken to be equal too."""
    layout, known = plan.layout, {0: plan.worker.needs()}

    def fill(ranks: list[int]) -> None:
        for rank in {ranks[0], ranks[-1]} - known.keys():
            known[rank] = Worker(plan.checkpoint, plan.options, layout.of_rank(rank), 1).needs()
        if known[ranks[0]] == known[ranks[-1]]:
            known.update(dict.fromkeys(ranks, known[ranks[0]]))
        elif len(ranks) > 2:
            fill(ranks[: len(ranks) // 2 + 1])
            fill(ranks[len(ranks) // 2 :])

    num_distinct = layout.size // (1 if layout.spans_replicas else layout.data_size)
    for stage in range(layout.pipeline_size):
        fill([rank for rank in layout.expert_ranks(stage) if rank < num_distinct])
    return [known[rank % num_distinct] for rank in range(layout.size)]


def _state(needs: Needs, length: int) -> dict[str, int]:
    footprint = footprint_of([needs])
    return {
        "state_bytes_per_token": needs.units[Unit.PAGE] // PAGE_TOKENS,
        "state_bytes_per_sequence": footprint.sequence_bytes(length) - pages_for(length) * footprint.page_bytes,
        "sequence_bytes": footprint.sequence_bytes(length),
    }


def _facts(plan: Plan) -> dict[str, Any]:
    model, checkpoint, layout = plan.model, plan.checkpoint, plan.layout
    stores = [store for store in (checkpoint.weights, plan.worker.head_weights) if store]
    needs = _needs(plan)
    whole = needs[0] if layout.size == 1 else Worker(checkpoint, plan.options, RankLayout(), 1).needs()
    budget, footprint = plan.local_budget(needs), footprint_of([whole])
    mixers = [layer.mixer.states[0] for layer in model.layers]
    kinds = Counter(
        ("full attention" if each.window is None else f"window of {each.window}")
        if isinstance(each, KVState)
        else "DeltaNet"
        for each in mixers
    )
    mixtures = list(model.mixtures.values())
    length = plan.options.max_model_len or min(model.context_length, 32768)
    facts: dict[str, Any] = {
        "architecture": checkpoint.config.text("model_type"),
        "layers": dict(kinds),
        "experts": mixtures
        and {
            "layers": len(mixtures),
            "count": mixtures[0].count,
            "chosen": mixtures[0].router.top_k,
        },
        "parameters": sum(store.num_parameters() for store in stores),
        "vocabulary": model.vocab_size,
        "context": model.context_length,
        "from_config_alone": checkpoint.weights.assumed is not None,
        "formats": checkpoint.weights.bytes_by_format(),
        "weight_bytes": whole.weights,
        "mapped_bytes": budget.mapped_bytes,
        "speculation": plan.describe_speculation(),
        "left_out": checkpoint.weights.left_out(),
        "length": length,
        **_state(whole, length),
        "sequence_bytes_with_all_keys": footprint.sequence_bytes(length, chunk=length),
        "ranks": [
            {"rank": rank, "stage": layout.of_rank(rank).stage, "weight_bytes": each.weights, **_state(each, length)}
            for rank, each in enumerate(needs)
        ],
        "available_bytes": plan.worker.backend.memory().available,
    }
    try:
        capacity = budget.capacity()
    except BraidError as error:
        return facts | {"fits": False, "verdict": str(error)}
    room = f"a cache of {format_bytes(capacity.cache_bytes)}{' a rank' * (layout.size > 1)}"
    room += f" and a context of {capacity.max_model_len:,} tokens"
    room += f", but {format_bytes(budget.mapped_bytes)} of experts stay memory-mapped" * bool(budget.mapped_bytes)
    return facts | {"fits": True, "verdict": room}


def _prose(facts: dict[str, Any]) -> str:
    experts, formats = (
        facts["experts"],
        ", ".join(f"{name} {format_bytes(size)}" for name, size in facts["formats"].items()),
    )
    sequence, saving = (
        format_bytes(facts["sequence_bytes"]),
        facts["sequence_bytes_with_all_keys"] / facts["sequence_bytes"],
    )
    lines = {
        "architecture": facts["architecture"],
        "layers": ", ".join(f"{count} {kind}" for kind, count in facts["layers"].items()),
        "experts": experts and f"{experts['chosen']} of {experts['count']}, in {experts['layers']} layers",
        "parameters": f"{facts['parameters'] / 1e9:.3g} billion"
        if facts["parameters"] >= 1e9
        else f"{facts['parameters'] / 1e6:.3g} million",
        "vocabulary": f"{facts['vocabulary']:,} tokens",
        "context": f"{facts['context']:,} tokens",
        "weights": f"{format_bytes(facts['weight_bytes'])} ({formats})"
        + ", estimated from the config" * facts["from_config_alone"],
        "speculation": facts["speculation"],
        "left out": facts["left_out"],
        "state per token": format_bytes(facts["state_bytes_per_token"]),
        "state per sequence": format_bytes(facts["state_bytes_per_sequence"]),
        f"at {facts['length']:,} tokens": sequence
        + f", {saving:.1f} times less than with all keys kept" * (saving > 1),
        **{
            f"rank {rank['rank']}": f"{format_bytes(rank['weight_bytes'])} of weights; "
            f"{format_bytes(rank['state_bytes_per_token'])} a token and "
            f"{format_bytes(rank['state_bytes_per_sequence'])} a sequence; "
            f"{format_bytes(rank['sequence_bytes'])} at {facts['length']:,} tokens"
            for rank in facts["ranks"]
            if len(facts["ranks"]) > 1
        },
        "fits this machine": f"{'yes, with' if facts['fits'] else 'no:'} {facts['verdict']}",
    }
    return "\n".join(f"{name:20}{value}" for name, value in lines.items() if value)
