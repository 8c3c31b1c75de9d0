"""Perplexity as llama-perplexity measures it: chunks of 512 tokens, each scored on its second half.

With --against, also the mean Kullback-Leibler divergence from another checkpoint of the same model.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from braid import LLM, SamplingParams

CHUNK = 512


def logprobs(llm: LLM, chunks: list[list[int]]) -> Iterator[np.ndarray]:
    """[scored positions, vocabulary] for each chunk."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    for chunk in chunks:
        (result,) = llm.generate({"prompt_token_ids": chunk}, params)
        yield np.stack([entry._values for entry in result.prompt_logprobs[CHUNK // 2 + 1 :]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--against", metavar="MODEL")
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="of the LLM")
    parsed = parser.parse_args()
    llm = LLM(parsed.model, max_model_len=CHUNK + 1, **parsed.options)
    tokens = llm.get_tokenizer().encode(parsed.text.read_text())
    chunks = [tokens[start : start + CHUNK] for start in range(0, len(tokens) - CHUNK + 1, CHUNK)][: parsed.chunks]
    others = parsed.against and logprobs(LLM(parsed.against, max_model_len=CHUNK + 1), chunks)
    losses, divergences = [], []
    for chunk, ours in zip(chunks, logprobs(llm, chunks), strict=True):
        losses.append(-ours[np.arange(len(ours)), chunk[CHUNK // 2 + 1 :]].mean(dtype=np.float64))
        if others:
            theirs = next(others)
            divergences.append((np.exp(theirs) * (theirs - ours)).sum(-1).mean())
    divergence = f", KL divergence {np.mean(divergences):.5f}" if divergences else ""
    print(f"perplexity {np.exp(np.mean(losses)):.4f}{divergence}, over {len(chunks)} chunks")


if __name__ == "__main__":
    main()
