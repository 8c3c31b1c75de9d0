"""Describe a model, and say whether it fits this machine, without loading its weights."""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from braid import system
from braid.batch import PAGE_TOKENS, Unit
from braid.cache import pages_for
from braid.checkpoint import locate, open_checkpoint
from braid.cli.flags import add_engine_flags, engine_options
from braid.errors import BraidError
from braid.layers.feed_forward import MixtureOfExperts
from braid.ops import KVState
from braid.options import Options
from braid.startup import Plan
from braid.system import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print exact figures as JSON")
    add_engine_flags(parser)


def run(parsed: argparse.Namespace) -> None:
    options = Options(**engine_options(parsed))
    with tempfile.TemporaryDirectory() as scratch:
        path = locate(parsed.model, options.revision, headers_into=Path(scratch))
        facts = _facts(Plan(open_checkpoint(path, options.hf_overrides, allow_bare=True), options))
    print(json.dumps(facts, indent=1) if parsed.json else _prose(facts))


def _facts(plan: Plan) -> dict[str, Any]:
    model, checkpoint, footprint = plan.model, plan.checkpoint, plan.footprint
    mixers = [layer.mixer.states[0] for layer in model.layers]
    kinds = Counter(
        ("full attention" if each.window is None else f"window of {each.window}")
        if isinstance(each, KVState)
        else "DeltaNet"
        for each in mixers
    )
    mixtures = [layer.mlp for layer in model.layers if isinstance(layer.mlp, MixtureOfExperts)]
    length = plan.options.max_model_len or min(model.context_length, 32768)
    facts: dict[str, Any] = {
        "architecture": checkpoint.config.text("model_type"),
        "layers": dict(kinds),
        "experts": mixtures
        and {
            "layers": len(mixtures),
            "count": mixtures[0].gates[0].weight.num_rows,
            "chosen": mixtures[0].router.top_k,
        },
        "parameters": sum(weight.num_rows * weight.num_columns for weight in plan.weights),
        "vocabulary": model.vocab_size,
        "context": model.context_length,
        "from_config_alone": checkpoint.weights.assumed is not None,
        "formats": checkpoint.weights.bytes_by_format(),
        "weight_bytes": plan.weight_bytes,
        "mapped_bytes": plan.mapped_bytes,
        "speculation": plan.describe_speculation(),
        "left_out": checkpoint.weights.left_out(),
        "state_bytes_per_token": sum(plan.backend.unit_bytes(each) for each in model.states if each.unit == Unit.PAGE)
        // PAGE_TOKENS,
        "state_bytes_per_sequence": footprint.sequence_bytes(length) - pages_for(length) * footprint.page_bytes,
        "length": length,
        "sequence_bytes": footprint.sequence_bytes(length),
        "sequence_bytes_with_all_keys": footprint.sequence_bytes(length, chunk=length),
        "available_bytes": system.available_memory(),
    }
    try:
        capacity = plan.capacity()
    except BraidError as error:
        return facts | {"fits": False, "verdict": str(error)}
    room = f"a cache of {format_bytes(capacity.cache_bytes)} and a context of {capacity.max_model_len:,} tokens"
    room += f", but {format_bytes(plan.mapped_bytes)} of experts stay memory-mapped" * bool(plan.mapped_bytes)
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
        "fits this machine": f"{'yes, with' if facts['fits'] else 'no:'} {facts['verdict']}",
    }
    return "\n".join(f"{name:20}{value}" for name, value in lines.items() if value)
