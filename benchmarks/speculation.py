"""What speculation costs and gains.

`head MODEL.gguf` gives a Qwen3-Next or MiMo model an MTP head of real shape, made of its own weights, and times steps
with 0 to 3 drafts. Such a head is never right, so the drafts are replaced with the known reply once it has run.
`edit MODEL` has a real model edit a file, with and without n-gram drafts.
"""

import argparse
import inspect
import tempfile
import textwrap
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import gguf
import numpy as np

from braid import LLM, SamplingParams

PUBLISHED_TOKENS_PER_STEP = 3.6  # MiMo-V2-Flash with three drafts, arXiv 2601.02780


def write_head(model: Path, path: Path) -> None:
    reader = gguf.GGUFReader(model)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    architecture = reader.fields["general.architecture"].contents()
    depth, is_mimo = reader.fields[f"{architecture}.block_count"].contents(), architecture == "mimo2"
    count, source = (3, "blk.0.") if is_mimo else (1, f"blk.{depth - 1}.")
    writer = gguf.GGUFWriter(path, architecture)
    for key, field in reader.fields.items():
        if key.startswith(architecture) and not key.endswith(("block_count", "nextn_predict_layers")):
            value = field.contents()
            writer.add_key_value(key, value + value[:1] * count if isinstance(value, list) else value, *field.types)
    writer.add_block_count(depth + count)
    writer.add_nextn_predict_layers(count)

    layer = {
        name.removeprefix(source): (each.data, each.tensor_type)
        for name, each in tensors.items()
        if name.startswith(source)
    }
    norms = ("nextn.enorm", "nextn.hnorm", "layer_output_norm" if is_mimo else "nextn.shared_head_norm")
    layer |= {f"{name}.weight": layer["attn_norm.weight"] for name in norms}
    layer["nextn.eh_proj.weight"] = layer["attn_output.weight"]  # which is twice as wide as high too
    if is_mimo:  # a dense MLP, as wide as several experts
        share = reader.fields["mimo2.feed_forward_length"].contents() // len(layer["ffn_up_exps.weight"][0][0])
        for name in ("gate", "up", "down"):
            stack, kind = layer.pop(f"ffn_{name}_exps.weight")
            layer[f"ffn_{name}.weight"] = (np.concatenate(stack[:share], axis=int(name == "down")), kind)
        del layer["ffn_gate_inp.weight"], layer["exp_probs_b.bias"]
    for number in range(depth, depth + count):
        for name, (data, kind) in layer.items():
            writer.add_tensor(f"blk.{number}.{name}", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decode(llm: LLM, prompt: dict, params: SamplingParams) -> tuple[float, list[list[int]]]:
    """The seconds after the first token, and each step's tokens."""
    times, steps = zip(
        *((time.perf_counter(), each.outputs[0].token_ids) for each in llm.stream(prompt, params)), strict=True
    )
    return times[-1] - times[0], list(steps)


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def time_head(model: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_head(Path(model), head := Path(folder) / "head.gguf")
        plain, drafting, adaptive = (
            LLM(model, max_model_len=1024, enable_prefix_caching=False, speculative_config=config)
            for config in (None, {"model": head, "num_speculative_tokens": 3}, {"model": head})
        )
    engine, figures, reply, drafting_times = drafting._dispatcher._ledger.engine, defaultdict(list), [], []
    propose = engine.drafter.propose

    def propose_the_reply(chunks: list) -> None:
        start = time.perf_counter()
        propose(chunks)
        drafting_times.append(time.perf_counter() - start)
        for chunk in chunks:
            chunk.drafts = reply[chunk.sequence.num_generated :][: len(chunk.drafts)]

    engine.drafter.propose = propose_the_reply
    for seed in range(rounds):
        prompt = {"prompt_token_ids": np.random.default_rng(seed).integers(0, 40_000, 64).tolist()}
        params = SamplingParams(max_tokens=97, ignore_eos=True, seed=seed)
        for count in (1, 2, 3):
            seconds, steps = decode(plain, prompt, params)
            unit, reply[:] = seconds / (len(steps) - 1), [token for step in steps for token in step]
            engine.draft_length.limit, drafting_times[:] = count, []
            seconds, steps = decode(drafting, prompt, params)
            figures[count, "step"].append(seconds / (len(steps) - 1) / unit)
            figures[count, "draft"].append(sum(drafting_times[1:]) / (len(steps) - 1) / unit)
        # Token by token in turns, since the difference is smaller than the machine's drift.
        streams = [
            llm.stream(prompt, SamplingParams(max_tokens=513, ignore_eos=True, seed=seed)) for llm in (plain, adaptive)
        ]
        totals = [0.0, 0.0]
        for side in (0, 1):
            next(streams[side])
        for number in range(1024):
            start, side = time.perf_counter(), number // 16 % 2
            next(streams[side], None)
            totals[side] += time.perf_counter() - start
        figures["rejected"].append(totals[1] / totals[0])
    print("| Drafts | Drafting | Verifying | Step | Break-even acceptance |\n|---|---|---|---|---|")
    chances = np.linspace(0, 1, 1001)
    for count in (1, 2, 3):
        step, draft = median(figures[count, "step"]), median(figures[count, "draft"])
        even = np.interp(step, sum(chances**power for power in range(count + 1)), chances)
        print(f"| {count} | {draft:.2f} | {step - draft:.2f} | {spread(figures[count, 'step'])} | {even:.0%} |")
    print(f"Projected speed-up at {PUBLISHED_TOKENS_PER_STEP} tokens a step: {PUBLISHED_TOKENS_PER_STEP / step:.2f}")
    print(f"Time with adaptive drafts that are all rejected: {spread([100 * each for each in figures['rejected']])}%")


def time_edit(model: str, rounds: int) -> None:
    source = inspect.getsource(textwrap.indent) + "\n" + inspect.getsource(textwrap.shorten)
    task = f"```python\n{source}```\nRepeat this whole file, with the argument `prefix` renamed to `margin`."
    configs = {
        "off": None,
        "adaptive": {"method": "ngram"},
        "4 drafts": {"method": "ngram", "num_speculative_tokens": 4},
    }
    llms = {name: LLM(model, max_model_len=2048, speculative_config=config) for name, config in configs.items()}
    tokens = (
        llms["off"].get_tokenizer().apply_chat_template([{"role": "user", "content": task}], add_generation_prompt=True)
    )
    params = SamplingParams(temperature=0, max_tokens=300)
    results = [
        {name: decode(llm, {"prompt_token_ids": tokens}, params) for name, llm in llms.items()} for _ in range(rounds)
    ]
    reply = [token for step in results[0]["off"][1] for token in step]
    print(llms["off"].get_tokenizer().decode(reply))
    for name, (_, steps) in results[0].items():
        assert [token for step in steps for token in step] == reply
        gains = spread([each["off"][0] / each[name][0] for each in results])
        print(f"{name}: {len(reply) / len(steps):.2f} tokens a step, speed-up {gains}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("head", "edit"))
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parsed = parser.parse_args()
    (time_head if parsed.task == "head" else time_edit)(parsed.model, parsed.rounds)


if __name__ == "__main__":
    main()
