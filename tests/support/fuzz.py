"""Feeds damaged input to the readers that Braid wrote: python fuzz.py ROUNDS SEED MODEL ...

Under caps on memory and on each round's time, a reader must give a result or a BraidError.
"""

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

MEMORY_BYTES, SECONDS = 2 * 2**30, 10
NUMBERS = [-1, 0, 1, 2, 3, 7, 33, 4096, 2**24, 2**31, 2**63, 1e-40, 0.5, 1e39, float("nan")]
PATTERNS = ["(", "re:(", "(.*)*(.*)*(.*)*\\1\\2\\3!", "re:(.|.)*(.|.)*\\1!", "re:((a{999}){999}){999}", "-:.*", "+:["]
VALUES = [*NUMBERS, *PATTERNS, None, True, "", "int", "\ud800", [], [0], [[1], 2], [128, 0], PATTERNS, {}, {"bits": 3}]
VALUES += [{pattern: {"bits": 2}} for pattern in PATTERNS]
KEYS = ["bits", "group_size", "sym", "dynamic", "extra_config", "ignore", "rope_scaling", "head_dim", "text_config"]
PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<function=f>", "<function="]
PIECES += ["</function>", "<parameter=p>", "</parameter>", '{"name":"f","arguments":{', '{"name":', '"arguments":']
PIECES += ["\\ud800", "1e999", "null", "NaN", *"{}[]\"\\,:('9> \n"]


def mutate_json(value, rng):
    """Changes, adds or removes one member, at any depth."""
    places = []

    def visit(holder):
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                visit(holder[key])

    visit(value)
    holder, key = rng.choice(places)
    if (kind := rng.random()) < 0.1:
        del holder[key]
    else:
        key = rng.choice(KEYS) if kind < 0.3 and isinstance(holder, dict) else key
        holder[key] = json.loads(json.dumps(rng.choice(NUMBERS if kind > 0.6 else VALUES)))
    return value


def damage(path, data, rng):
    if path.suffix == ".json":
        config = json.loads(data)
        mutate_json(config.get("quantization_config") or config if rng.random() < 0.6 else config, rng)
        return json.dumps(config).encode()
    if path.suffix == ".safetensors":
        size = int.from_bytes(data[:8], "little")
        header = json.loads(data[8 : 8 + size])
        name = rng.choice([name for name in header if "shape" in header[name]])
        if (kind := rng.random()) < 0.4:  # these two leave the container valid
            header[name]["shape"] = rng.choice(
                [header[name]["shape"][::-1], [*header[name]["shape"], 1], [1, *header[name]["shape"]]]
            )
        elif kind < 0.7:
            header[name]["dtype"] = {"F16": "I16", "BF16": "F16", "I32": "F32", "F32": "I32"}.get(
                header[name]["dtype"], "I8"
            )
        else:
            mutate_json(header, rng)
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + data[8 + size :]
    at = rng.choice([rng.randrange(1200), data.rindex(b".weight") - rng.randrange(-40, 1500)])
    new = rng.choice([rng.randbytes(1), b"\0" * 4, b"\xff" * 8, (2**24).to_bytes(4, "little")])
    return data[:at] + new + data[at + len(new) :]


def load(folder, rng):
    path = rng.choice([each for each in sorted(folder.iterdir()) if each.name.startswith(("config", "model"))])
    data = path.read_bytes()
    path.write_bytes(damage(path, data, rng))
    try:
        with LLM(folder, num_threads=1, kv_cache_memory_bytes=2**24) as llm:
            llm.generate({"prompt_token_ids": [1, 2, 3]}, SamplingParams(max_tokens=2))
    finally:
        path.write_bytes(data)


def parse(rng):
    schema = mutate_json(
        {"properties": {"p": {"anyOf": [{"type": ["integer", "array"]}, {"$ref": "#/properties/p"}]}}}, rng
    )
    tools = [{"function": {"name": "f", "parameters": schema}}]
    parser = ReplyParser(
        Dialect(rng.choice(["json", "xml", "json_list"])), rng.choice(["open", "thinking", "answer"]), tools
    )
    opening = rng.choice(["", "<tool_call><function=f><parameter=p>", '<tool_call>{"arguments":'])
    for piece in [opening, *rng.choices(PIECES, k=30)]:
        parser.feed(piece * rng.choice([1] * 20 + [5000]))
    parser.finish(rng.random() < 0.5)


def main(num_rounds, seed, models):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # which nothing catches
    logging.disable()
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        copies = [
            shutil.copytree(model, Path(scratch) / str(number), copy_function=shutil.copyfile)
            for number, model in enumerate(models)
        ]
        for number in range(seed, seed + num_rounds):
            signal.alarm(SECONDS)
            try:
                parse(rng := random.Random(number))
                load(rng.choice(copies), rng)
                outcomes["loaded"] += 1
            except BraidError:
                outcomes["refused"] += 1
            except BaseException as error:
                error.add_note(f"with the seed {number}")
                raise
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
