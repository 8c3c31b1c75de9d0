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
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import gguf
import numpy as np

from braid import RequestOutput, SamplingParams
from braid.frontend.blocking import BlockingDriver
from braid.frontend.frontend import Frontend

PUBLISHED_TOKENS_PER_STEP = 3.6  # MiMo-V2-Flash with three drafts, arXiv 2601.02780
DRAFT_COUNTS = (1, 2, 3)
PROMPT_TOKENS = 64
PROMPT_VOCABULARY = 40_000  # random prompts are drawn from this many ids
TIMED_TOKENS = 96  # a whole number of steps with any of the draft counts
TURNS = 32  # that each of two models takes, when they are compared token by token
TURN_TOKENS = 16

Model = Frontend[BlockingDriver]
Tensors = dict[str, tuple[np.ndarray, gguf.GGMLQuantizationType]]


class Decoded(NamedTuple):
    seconds: float  # after the first token
    steps: list[list[int]]  # the tokens of each, the first from the prompt

    @property
    def tokens(self) -> list[int]:
        return [token for step in self.steps for token in step]

    @property
    def num_timed_steps(self) -> int:
        return len(self.steps) - 1

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.num_timed_steps


def head_module(reader: gguf.GGUFReader, source_layer: int, is_mimo: bool) -> Tensors:
    """Returns the tensors of one module of an MTP head, made of those of one of the model's layers."""
    prefix = f"blk.{source_layer}."
    module = {}
    for tensor in reader.tensors:
        if tensor.name.startswith(prefix):
            module[tensor.name.removeprefix(prefix)] = (tensor.data, tensor.tensor_type)
    output_norm = "layer_output_norm" if is_mimo else "nextn.shared_head_norm"
    for name in ("nextn.enorm", "nextn.hnorm", output_norm):
        module[f"{name}.weight"] = module["attn_norm.weight"]
    module["nextn.eh_proj.weight"] = module["attn_output.weight"]  # which is twice as wide as high too
    if is_mimo:  # a dense MLP, as wide as several experts
        up_experts, _ = module["ffn_up_exps.weight"]
        num_experts = reader.fields["mimo2.feed_forward_length"].contents() // len(up_experts[0])
        for name, axis in (("gate", 0), ("up", 0), ("down", 1)):
            experts, tensor_type = module.pop(f"ffn_{name}_exps.weight")
            module[f"ffn_{name}.weight"] = (np.concatenate(experts[:num_experts], axis=axis), tensor_type)
        del module["ffn_gate_inp.weight"]
        del module["exp_probs_b.bias"]
    return module


def write_head(model: Path, path: Path) -> None:
    """Writes a GGUF file with an MTP head of the shape that the model's published one has."""
    reader = gguf.GGUFReader(model)
    architecture = reader.fields["general.architecture"].contents()
    num_layers = reader.fields[f"{architecture}.block_count"].contents()
    is_mimo = architecture == "mimo2"
    num_modules = 3 if is_mimo else 1
    source_layer = 0 if is_mimo else num_layers - 1

    writer = gguf.GGUFWriter(path, architecture)
    for key, field in reader.fields.items():
        if key.startswith(architecture) and not key.endswith(("block_count", "nextn_predict_layers")):
            value = field.contents()
            if isinstance(value, list):  # one entry a layer; the modules take the first layer's
                value = value + value[:1] * num_modules
            writer.add_key_value(key, value, *field.types)
    writer.add_block_count(num_layers + num_modules)
    writer.add_nextn_predict_layers(num_modules)
    module = head_module(reader, source_layer, is_mimo)
    for number in range(num_layers, num_layers + num_modules):
        for name, (data, tensor_type) in module.items():
            writer.add_tensor(f"blk.{number}.{name}", data, raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def stream(model: Model, prompt: list[int], params: SamplingParams) -> Iterator[RequestOutput]:
    return model.driver.stream(model.reader.request({"prompt_token_ids": prompt}, params))


def decode(model: Model, prompt: list[int], params: SamplingParams) -> Decoded:
    times = []
    steps = []
    for output in stream(model, prompt, params):
        times.append(time.perf_counter())
        steps.append(output.outputs[0].token_ids)
    return Decoded(times[-1] - times[0], steps)


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


class RiggedDrafts:
    """Lets a model's head run and times it, but then replaces its drafts with a known reply."""

    def __init__(self, model: Model) -> None:
        with model.driver.between_steps() as tracker:
            self._engine = tracker.engine
        self._real_propose = self._engine.drafter.propose
        self._engine.drafter.propose = self._propose
        self._reply: list[int] = []
        self.seconds: list[float] = []  # of each step's drafting

    def reset(self, reply: list[int], num_drafts: int) -> None:
        self._reply = reply
        self._engine.draft_length.limit = num_drafts
        self.seconds = []

    def _propose(self, chunks: list) -> None:
        began = time.perf_counter()
        self._real_propose(chunks)
        self.seconds.append(time.perf_counter() - began)
        for chunk in chunks:
            start = chunk.sequence.num_generated
            chunk.drafts = self._reply[start : start + len(chunk.drafts)]


def time_ratio(model: Model, baseline: Model, prompt: list[int], seed: int) -> float:
    """Returns a model's time over the baseline's. They take short turns, since the machine drifts by more."""
    params = SamplingParams(max_tokens=1 + TURNS * TURN_TOKENS, ignore_eos=True, seed=seed)
    streams = {"baseline": stream(baseline, prompt, params), "model": stream(model, prompt, params)}
    for outputs in streams.values():
        next(outputs)  # reads the prompt
    seconds = dict.fromkeys(streams, 0.0)
    for _ in range(TURNS):
        for name, outputs in streams.items():
            began = time.perf_counter()
            for _ in range(TURN_TOKENS):
                next(outputs, None)
            seconds[name] += time.perf_counter() - began
    return seconds["model"] / seconds["baseline"]


def break_even_acceptance(step_cost: float, num_drafts: int) -> float:
    """Returns the chance of a draft being right at which a step gives as many tokens as it costs plain steps."""
    chances = np.linspace(0, 1, 1001)
    expected_tokens = sum(chances**power for power in range(num_drafts + 1))
    return np.interp(step_cost, expected_tokens, chances)


def time_head(path: str, num_rounds: int) -> None:
    """Prints what drafting and verifying cost, in plain steps, and what adaptive drafts cost when all are wrong."""

    def load(speculative_config: dict | None) -> Model:
        options = {"max_model_len": 1024, "enable_prefix_caching": False, "speculative_config": speculative_config}
        return Frontend(path, options, BlockingDriver)

    with tempfile.TemporaryDirectory() as folder:
        head = Path(folder) / "head.gguf"
        write_head(Path(path), head)
        plain = load(None)
        drafting = load({"model": head, "num_speculative_tokens": max(DRAFT_COUNTS)})
        adaptive = load({"model": head})
    rigged = RiggedDrafts(drafting)
    step_costs = defaultdict(list)  # by the number of drafts
    draft_costs = defaultdict(list)
    rejected_percents = []
    for seed in range(num_rounds):
        prompt = np.random.default_rng(seed).integers(0, PROMPT_VOCABULARY, PROMPT_TOKENS).tolist()
        params = SamplingParams(max_tokens=1 + TIMED_TOKENS, ignore_eos=True, seed=seed)
        for count in DRAFT_COUNTS:
            without = decode(plain, prompt, params)
            rigged.reset(without.tokens, count)
            with_drafts = decode(drafting, prompt, params)
            draft_seconds = sum(rigged.seconds[1:]) / with_drafts.num_timed_steps
            step_costs[count].append(with_drafts.step_seconds / without.step_seconds)
            draft_costs[count].append(draft_seconds / without.step_seconds)
        rejected_percents.append(100 * time_ratio(adaptive, plain, prompt, seed))

    print("| Drafts | Drafting | Verifying | Step | Break-even acceptance |\n|---|---|---|---|---|")
    for count in DRAFT_COUNTS:
        step = median(step_costs[count])
        draft = median(draft_costs[count])
        acceptance = break_even_acceptance(step, count)
        print(f"| {count} | {draft:.2f} | {step - draft:.2f} | {spread(step_costs[count])} | {acceptance:.0%} |")
    speed_up = PUBLISHED_TOKENS_PER_STEP / median(step_costs[max(DRAFT_COUNTS)])
    print(f"Projected speed-up at {PUBLISHED_TOKENS_PER_STEP} tokens a step: {speed_up:.2f}")
    print(f"Time with adaptive drafts that are all rejected: {spread(rejected_percents)}%")


def time_edit(path: str, num_rounds: int) -> None:
    """Prints a model's edit of a file, and how much faster n-gram drafts make it."""
    source = inspect.getsource(textwrap.indent) + "\n" + inspect.getsource(textwrap.shorten)
    task = f"```python\n{source}```\nRepeat this whole file, with the argument `prefix` renamed to `margin`."
    configs = {
        "off": None,
        "adaptive": {"method": "ngram"},
        "4 drafts": {"method": "ngram", "num_speculative_tokens": 4},
    }
    models = {
        name: Frontend(path, {"max_model_len": 2048, "speculative_config": config}, BlockingDriver)
        for name, config in configs.items()
    }
    tokenizer = models["off"].reader.text.tokenizer
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": task}], add_generation_prompt=True)
    params = SamplingParams(temperature=0, max_tokens=300)
    rounds = []
    for _ in range(num_rounds):
        rounds.append({name: decode(model, prompt, params) for name, model in models.items()})

    reply = rounds[0]["off"].tokens
    print(tokenizer.decode(reply))
    for name, decoded in rounds[0].items():
        assert decoded.tokens == reply
        gains = [results["off"].seconds / results[name].seconds for results in rounds]
        print(f"{name}: {len(reply) / len(decoded.steps):.2f} tokens a step, speed-up {spread(gains)}")


def main() -> None:
    tasks = {"head": time_head, "edit": time_edit}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parsed = parser.parse_args()
    tasks[parsed.task](parsed.model, parsed.rounds)


if __name__ == "__main__":
    main()
