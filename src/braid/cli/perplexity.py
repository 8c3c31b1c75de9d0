"""Score a text, to judge a quantization. The method is that of llama-perplexity."""

import argparse
import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from braid.checkpoint.files import read_text
from braid.cli.flags import add_engine_flags, engine_options
from braid.config.sampling_params import SamplingParams
from braid.core import validation as check
from braid.errors import BraidError
from braid.frontend.llm import LLM

_CHUNK_TOKENS = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, help="UTF-8 text")
    add("--chunk-tokens", type=int, metavar="N", help=f"the second half of each is scored (default: {_CHUNK_TOKENS})")
    add("--chunks", type=int, metavar="N", help="stop after this many")
    add("--against", metavar="MODEL", help="another form of the same model, to give the KL divergence from")
    add("--json", action="store_true", help="print exact figures as JSON")
    add_engine_flags(parser)
    parser.set_defaults(enable_prefix_caching=False, speculative_config={"num_speculative_tokens": 0})


def _chunks(llm: LLM, tokens: list[int], parsed: argparse.Namespace) -> list[list[int]]:
    """Each begins as a prompt does. A short text is one chunk."""
    length = parsed.chunk_tokens or min(_CHUNK_TOKENS, llm._reader.max_model_len - 1)
    if (length := min(length, len(tokens))) < 4:
        raise BraidError(f"{parsed.file} has {len(tokens)} tokens, but a chunk needs at least 4")
    opening = llm.get_tokenizer().encode("")[:1]
    starts = range(0, len(tokens) - length + 1, length)[: parsed.chunks]
    return [opening + tokens[start + len(opening) : start + length] for start in starts]


def _scored(llm: LLM, chunk: list[int], count: int) -> list[Any]:
    params = SamplingParams(max_tokens=1, prompt_logprobs=count, detokenize=False)
    return (llm.generate({"prompt_token_ids": chunk}, params)[0].prompt_logprobs or [])[len(chunk) // 2 + 1 :]


def run(parsed: argparse.Namespace) -> None:
    from tqdm import tqdm

    for name, low in (("chunk_tokens", 4), ("chunks", 1)):
        if getattr(parsed, name) is not None:
            check.integer("--" + name.replace("_", "-"), getattr(parsed, name), low)
    text, options = read_text(parsed.file), engine_options(parsed)
    losses, divergences = list[float](), list[float]()
    with ExitStack() as stack:
        llm = stack.enter_context(LLM(parsed.model, **options))
        chunks = _chunks(llm, tokens := llm.get_tokenizer().encode(text), parsed)
        if other := parsed.against:
            kept = ("backend", "device", "num_threads", "speculative_config")
            shared = {name: options[name] for name in kept if name in options}
            other = stack.enter_context(LLM(other, **shared, max_model_len=len(chunks[0]) + 1))
            if other._reader.vocab_size != llm._reader.vocab_size or other.get_tokenizer().encode(text) != tokens:
                raise BraidError(f"{parsed.against} has another vocabulary than {parsed.model}")
        for chunk in tqdm(chunks, unit="chunk", disable=None):
            ours = _scored(llm, chunk, -1 if other else 0)
            losses += [-entry[token].logprob for entry, token in zip(ours, chunk[-len(ours) :], strict=True)]
            for own, theirs in zip(ours, _scored(other, chunk, -1) if other else (), strict=False):
                divergences.append(float(np.exp(theirs._values) @ (theirs._values - own._values)))
    perplexity = math.exp(min(float(np.mean(losses)), 700))
    figures = {
        "perplexity": perplexity,
        "standard_error": perplexity * float(np.std(losses)) / math.sqrt(len(losses)),
        "kl_divergence": float(np.mean(divergences)) if other else None,
        "num_chunks": len(chunks),
        "num_scored_tokens": len(losses),
        "num_tokens": len(tokens),
    }
    prose = f"perplexity {perplexity:.4f} +/- {figures['standard_error']:.4f}"
    prose += f", KL divergence {figures['kl_divergence']:.5f}" if other else ""
    prose += f", from {len(losses):,} of the text's {len(tokens):,} tokens, in {len(chunks)} x {len(chunks[0])}"
    print(json.dumps(figures, indent=1) if parsed.json else prose)
