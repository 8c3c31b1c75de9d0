"""Feeds damaged input to the readers that Braid wrote: python fuzz.py ROUNDS SEED MODEL ...

Under caps on memory and on each round's time, a reader must give a result or a BraidError.
"""

import copy
import json
import logging
import random
import resource
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from braid import LLM, BraidError, SamplingParams
from braid.text.dialect import Dialect
from braid.text.reply_parser import ReplyParser

MAX_MEMORY_BYTES = 2 * 2**30
MAX_ROUND_SECONDS = 10

# What the damage is made of: values and keys for JSON files, and pieces of a model's reply.
NUMBERS = [-1, 0, 1, 2, 3, 7, 33, 4096, 2**24, 2**31, 2**63, 1e-40, 0.5, 1e39, float("nan")]
PATTERNS = ["(", "re:(", "(.*)*(.*)*(.*)*\\1\\2\\3!", "re:(.|.)*(.|.)*\\1!", "re:((a{999}){999}){999}", "-:.*", "+:["]
VALUES = [
    *NUMBERS,
    *PATTERNS,
    *(None, True, "", "int", "\ud800", [], [0], [[1], 2], [128, 0], PATTERNS, {}, {"bits": 3}),
    *({pattern: {"bits": 2}} for pattern in PATTERNS),
]
KEYS = ["bits", "group_size", "sym", "dynamic", "extra_config", "ignore", "rope_scaling", "head_dim", "text_config"]
PIECES = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>"),
    *("<function=f>", "<function=", "</function>", "<parameter=p>", "</parameter>"),
    *('{"name":"f","arguments":{', '{"name":', '"arguments":', "\\ud800", "1e999", "null", "NaN"),
    *"{}[]\"\\,:('9> \n",
]
DTYPES_OF_THE_SAME_SIZE = {"F16": "I16", "BF16": "F16", "I32": "F32", "F32": "I32"}
LENGTH_BYTES = 8  # with which a safetensors file gives the length of its header


def members_of(holder):
    """Yields each member of a JSON value, at any depth, as its holder and its key."""
    keys = holder if isinstance(holder, dict) else range(len(holder))
    for key in keys:
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from members_of(holder[key])


def mutate_json(value, rng):
    """Changes, adds or removes one member, at any depth, and returns the value."""
    holder, key = rng.choice(list(members_of(value)))
    chance = rng.random()
    if chance < 0.1:
        del holder[key]
        return value
    if chance < 0.3 and isinstance(holder, dict):
        key = rng.choice(KEYS)
    holder[key] = copy.deepcopy(rng.choice(NUMBERS if chance > 0.6 else VALUES))
    return value


def damage_config(data, rng):
    config = json.loads(data)
    section = config
    if rng.random() < 0.6:
        section = config.get("quantization_config") or config
    mutate_json(section, rng)
    return json.dumps(config).encode()


def damage_safetensors(data, rng):
    """Damages the header. A new shape or type of the same size leaves the container valid."""
    header_end = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little")
    header = json.loads(data[LENGTH_BYTES:header_end])
    tensor = rng.choice([entry for entry in header.values() if "shape" in entry])
    chance = rng.random()
    if chance < 0.4:
        shape = tensor["shape"]
        tensor["shape"] = rng.choice([shape[::-1], [*shape, 1], [1, *shape]])
    elif chance < 0.7:
        tensor["dtype"] = DTYPES_OF_THE_SAME_SIZE.get(tensor["dtype"], "I8")
    else:
        mutate_json(header, rng)
    text = json.dumps(header).encode()
    return len(text).to_bytes(LENGTH_BYTES, "little") + text + data[header_end:]


def damage_gguf(data, rng):
    """Overwrites a few bytes, among the first keys or in the table of tensors."""
    in_keys = rng.randrange(1200)
    in_tensor_table = data.rindex(b".weight") - rng.randrange(-40, 1500)
    offset = rng.choice([in_keys, in_tensor_table])
    new = rng.choice([rng.randbytes(1), b"\0" * 4, b"\xff" * 8, (2**24).to_bytes(4, "little")])
    return data[:offset] + new + data[offset + len(new) :]


def load_damaged(folder, rng):
    """Damages one file of a checkpoint, generates from the checkpoint, and restores the file."""
    path = rng.choice([path for path in sorted(folder.iterdir()) if path.name.startswith(("config", "model"))])
    data = path.read_bytes()
    damage = {".json": damage_config, ".safetensors": damage_safetensors}.get(path.suffix, damage_gguf)
    path.write_bytes(damage(data, rng))
    try:
        with LLM(folder, num_threads=1, kv_cache_memory_bytes=2**24) as llm:
            llm.generate({"prompt_token_ids": [1, 2, 3]}, SamplingParams(max_tokens=2))
    finally:
        path.write_bytes(data)


def parse_nonsense(rng):
    """Parses a reply of random pieces, a few of them repeated very often, for a tool with a damaged schema."""
    schema = {"properties": {"p": {"anyOf": [{"type": ["integer", "array"]}, {"$ref": "#/properties/p"}]}}}
    tools = [{"function": {"name": "f", "parameters": mutate_json(schema, rng)}}]
    dialect = Dialect(rng.choice(["json", "xml", "json_list"]))
    parser = ReplyParser(dialect, rng.choice(["open", "thinking", "answer"]), tools)
    opening = rng.choice(["", "<tool_call><function=f><parameter=p>", '<tool_call>{"arguments":'])
    for piece in [opening, *rng.choices(PIECES, k=30)]:
        num_repeats = rng.choice([1] * 20 + [5000])
        parser.feed(piece * num_repeats)
    parser.finish(is_complete=rng.random() < 0.5)


def main(num_rounds, first_seed, models):
    """Runs the rounds on copies of the models, and prints how many were loaded and how many refused."""
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # raises KeyboardInterrupt, which no reader catches
    logging.disable()
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        copies = [
            shutil.copytree(model, Path(scratch) / str(number), copy_function=shutil.copyfile)
            for number, model in enumerate(models)
        ]
        for seed in range(first_seed, first_seed + num_rounds):
            signal.alarm(MAX_ROUND_SECONDS)
            rng = random.Random(seed)
            try:
                parse_nonsense(rng)
                load_damaged(rng.choice(copies), rng)
                outcomes["loaded"] += 1
            except BraidError:
                outcomes["refused"] += 1
            except BaseException as error:
                error.add_note(f"with the seed {seed}")
                raise
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(num_rounds=int(sys.argv[1]), first_seed=int(sys.argv[2]), models=sys.argv[3:])
