"""Checks and times a running `braid serve`.

`soak URL` sends good, malformed and abandoned requests from many clients, and checks every reply against the one that
the same request got alone. `stall URL` times a running stream and /health while a long prompt arrives.
"""

import argparse
import http.client
import json
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

MALFORMED = [b"{", b"[]", b'{"prompt": 5}', b'{"prompt": [-1]}', b'{"prompt": "a", "n": 1000}', b"\xff" * 999]


@contextmanager
def call(url: str, path: str, body: bytes | dict | None = None) -> Iterator[http.client.HTTPConnection]:
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=600)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if isinstance(body, dict) else body)
        yield connection


def chunks(connection: http.client.HTTPConnection) -> Iterator[dict]:
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return (json.loads(line.removeprefix(b"data: ")) for line in response if b"{" in line)


def gauges(url: str) -> dict[str, float]:
    with call(url, "/metrics") as connection:
        pattern = r"^\w+[:_](num_requests_\w+|kv_cache_usage_perc|resident_memory_bytes)\S* (\S+)$"
        return {
            name: float(value) for name, value in re.findall(pattern, connection.getresponse().read().decode(), re.M)
        }


def soak(url: str, clients: int, seconds: float) -> None:
    def request(number: int) -> tuple[str, dict]:
        prompt = f"Story {number}. " + "Once upon a time there was a cat. " * (number % 7)
        common = {"seed": number, "max_tokens": 4 + number % 20, "temperature": 0.9, "cache_salt": str(number % 2)}
        if number % 2:
            return "/v1/completions", common | {"prompt": prompt}
        extra = {"structured_outputs": {"regex": "[a-z ]+"}} if number % 6 == 0 else {}
        return "/v1/chat/completions", common | extra | {"messages": [{"role": "user", "content": prompt}]}

    def text_of(number: int, stream: bool) -> str:
        path, body = request(number)
        with call(url, path, body | {"stream": stream}) as connection:
            choices = [chunk["choices"][0] for chunk in chunks(connection)]
        return "".join(
            each.get("text") or each.get("delta", each.get("message", {})).get("content", "") for each in choices
        )

    def client(seed: int) -> Counter[str]:
        rng, counts = random.Random(seed), Counter()
        while time.monotonic() < deadline:
            kind, number = rng.choices(("good", "malformed", "abandoned"), (6, 2, 2))[0], rng.randrange(len(expected))
            if kind == "good":
                kind = "right" if text_of(number, rng.random() < 0.5) == expected[number] else "WRONG"
            elif kind == "malformed":
                with call(url, "/v1/completions", rng.choice(MALFORMED)) as connection:
                    kind = f"malformed, {connection.getresponse().status}"
            else:
                path, body = request(number)
                with call(url, path, body | {"stream": rng.random() < 0.5, "max_tokens": 900, "ignore_eos": True}):
                    time.sleep(rng.random())
            counts[kind] += 1
        return counts

    expected = [text_of(number, False) for number in range(100)]
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(clients) as pool:
        results, sizes = pool.map(client, range(clients)), []
        while time.monotonic() < deadline:
            time.sleep(seconds / 10)
            sizes.append(round(gauges(url)["resident_memory_bytes"] / 2**20))
        counts = sum(results, Counter())
    time.sleep(1)
    print(f"{dict(counts)}\nresident MiB: {sizes}\nat the end: {gauges(url)}")


def stall(url: str, length: int) -> None:
    gaps, answers, is_over, is_running = [], [], threading.Event(), threading.Event()

    def follow() -> None:
        with call(
            url, "/v1/completions", {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        ) as connection:
            last = None
            for _ in chunks(connection):
                gaps.append(time.monotonic() - (last or time.monotonic()))
                last = time.monotonic()
                is_running.set()
                if is_over.is_set():
                    return

    def probe() -> None:
        while not is_over.wait(0.1):
            start = time.monotonic()
            with call(url, "/health") as connection:
                assert connection.getresponse().status == 200
            answers.append(time.monotonic() - start)

    with ThreadPoolExecutor() as pool:
        watchers = [pool.submit(follow), pool.submit(probe)]
        is_running.wait(60)
        start = time.monotonic()
        try:
            with call(
                url, "/v1/completions", {"prompt": random.choices(range(100, 30_000), k=length), "max_tokens": 1}
            ) as connection:
                list(chunks(connection))
        finally:
            is_over.set()
        seconds = time.monotonic() - start
    for watcher in watchers:
        watcher.result()
    print(f"prompt {seconds:.1f} s; longest stall {max(gaps):.2f} s; slowest /health {1000 * max(answers):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("soak", "stall"))
    parser.add_argument("url")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--length", type=int, default=4000)
    parsed = parser.parse_args()
    if parsed.task == "soak":
        soak(parsed.url, parsed.clients, parsed.seconds)
    else:
        stall(parsed.url, parsed.length)


if __name__ == "__main__":
    main()
