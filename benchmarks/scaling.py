"""How the cost grows with ten times the load, and how speed falls when cores are short."""

import argparse
import asyncio
import random
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median

from braid import LLM, AsyncLLM, SamplingParams
from braid.core import system
from braid.runtime.worker import Worker

# The number of requests, the tokens of each prompt and of each reply, and whether they are streamed together.
LOADS = {
    "prompt length": lambda scale: (4, 500 * scale, 4, False),
    "reply length": lambda scale: (4, 8, 300 * scale, False),
    "requests in one call": lambda scale: (1000 * scale, 40, 4, False),
    "queued streams": lambda scale: (1000 * scale, 40, 4, True),
}


def cost(model: str, count: int, length: int, num_tokens: int, is_streamed: bool) -> tuple[float, float, float]:
    """The seconds in all, those outside the model's own arithmetic, and the growth of the peak memory in MB."""
    rng, params = random.Random(0), SamplingParams(max_tokens=num_tokens, ignore_eos=True)
    prompts = [{"prompt_token_ids": rng.choices(range(256), k=length)} for _ in range(count)]
    llm = (AsyncLLM if is_streamed else LLM)(model, max_model_len=6000, hf_overrides={"max_position_embeddings": 8192})
    execute, inside = Worker.execute, []

    def timed(*arguments: object) -> object:
        start, result = time.perf_counter(), execute(*arguments)
        inside.append(time.perf_counter() - start)
        return result

    async def drain(prompt: dict) -> None:
        async for _ in llm.stream(prompt, params):
            pass

    async def stream_all() -> None:
        await asyncio.gather(*map(drain, prompts))

    Worker.execute, before, start = timed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    asyncio.run(stream_all()) if is_streamed else llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    return seconds, seconds - sum(inside), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


def growth(model: str) -> None:
    print("| Ten times the | Time | Time outside the model | Memory |\n|---|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, load in LOADS.items():
            usual, large = (pool.submit(cost, model, *load(scale)).result() for scale in (1, 10))
            print(
                f"| {name} | " + " | ".join(f"{b / max(a, 1e-9):.1f}" for a, b in zip(usual, large, strict=True)) + " |"
            )


def crowding(model: str) -> None:
    def speed(num_threads: int, num_neighbours: int) -> float:
        neighbours = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(num_neighbours)]
        try:
            stream = llms[num_threads].stream({"prompt_token_ids": [1]}, SamplingParams(max_tokens=60, ignore_eos=True))
            times = [time.perf_counter() for _ in stream]
            return (len(times) - 1) / (times[-1] - times[0])
        finally:
            for neighbour in neighbours:
                neighbour.kill(), neighbour.wait()

    cores = system.usable_cores()
    settings = [
        (cores, 0),
        (2 * cores, 0),
        (8 * cores, 0),
        (cores, max(cores // 2, 1)),
        (cores, cores),
        (cores, 3 * cores),
    ]
    llms = {count: LLM(model, num_threads=count, max_model_len=128) for count in {count for count, _ in settings}}
    rounds = [[speed(*setting) for setting in settings] for _ in range(5)]
    print("| Threads | Busy neighbours | Decoding speed | Fair share |\n|---|---|---|---|")
    for index, (count, others) in enumerate(settings):
        ratio = median(each[index] / each[0] for each in rounds)
        print(f"| {count} | {others} | {ratio:.2f} | {count / (count + others):.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("growth", "crowding"))
    parser.add_argument("model", help="for growth a tiny one, in which the engine's own costs show")
    parsed = parser.parse_args()
    {"growth": growth, "crowding": crowding}[parsed.kind](parsed.model)
