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
from itertools import pairwise
from urllib.parse import urlsplit

MALFORMED = [b"{", b"[]", b'{"prompt": 5}', b'{"prompt": [-1]}', b'{"prompt": "a", "n": 1000}', b"\xff" * 999]
NUM_DISTINCT_REQUESTS = 100
GAUGE = re.compile(r"^\w+[:_](num_requests_\w+|kv_cache_usage_perc|resident_memory_bytes)\S* (\S+)$", re.MULTILINE)


@contextmanager
def call(url: str, path: str, body: bytes | dict | None = None) -> Iterator[http.client.HTTPConnection]:
    """Sends a request and yields its connection. Leaving before the reply has been read abandons the request."""
    method = "POST" if body else "GET"
    data = json.dumps(body) if isinstance(body, dict) else body
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=600)) as connection:
        connection.request(method, path, data)
        yield connection


def chunks(connection: http.client.HTTPConnection) -> Iterator[dict]:
    """Returns the JSON objects of a reply as they arrive. A reply that is not streamed has one."""
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return (json.loads(line.removeprefix(b"data: ")) for line in response if b"{" in line)


def gauges(url: str) -> dict[str, float]:
    """Returns the server's numbers of requests, and its use of cache and memory."""
    with call(url, "/metrics") as connection:
        text = connection.getresponse().read().decode()
    return {name: float(value) for name, value in GAUGE.findall(text)}


def numbered_request(number: int) -> tuple[str, dict]:
    """Returns the path and the body of a seeded request: a completion, a chat, or a chat under a grammar."""
    prompt = f"Story {number}. " + "Once upon a time there was a cat. " * (number % 7)
    body = {"seed": number, "max_tokens": 4 + number % 20, "temperature": 0.9, "cache_salt": str(number % 2)}
    if number % 2 == 1:
        return "/v1/completions", body | {"prompt": prompt}
    if number % 6 == 0:
        body["structured_outputs"] = {"regex": "[a-z ]+"}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": prompt}]}


def reply_text(url: str, number: int, is_streamed: bool) -> str:
    """Returns the text of the reply to a numbered request."""
    path, body = numbered_request(number)
    pieces = []
    with call(url, path, body | {"stream": is_streamed}) as connection:
        for chunk in chunks(connection):
            choice = chunk["choices"][0]
            message = choice.get("delta") or choice.get("message") or {}
            pieces.append(choice.get("text") or message.get("content", ""))
    return "".join(pieces)


def send_random_request(url: str, expected_texts: list[str], rng: random.Random) -> str:
    """Sends a good, a malformed or an abandoned request, and returns a word for the outcome."""
    (kind,) = rng.choices(("good", "malformed", "abandoned"), weights=(6, 2, 2))
    number = rng.randrange(len(expected_texts))
    if kind == "malformed":
        with call(url, "/v1/completions", rng.choice(MALFORMED)) as connection:
            return f"malformed, {connection.getresponse().status}"
    is_streamed = rng.random() < 0.5
    if kind == "good":
        return "right" if reply_text(url, number, is_streamed) == expected_texts[number] else "WRONG"
    path, body = numbered_request(number)
    with call(url, path, body | {"stream": is_streamed, "max_tokens": 900, "ignore_eos": True}):
        time.sleep(rng.random())
    return "abandoned"


def soak(url: str, num_clients: int, seconds: float) -> None:
    """Keeps the clients busy, and prints their outcomes, the server's memory over time, and its gauges at the end."""
    expected_texts = [reply_text(url, number, is_streamed=False) for number in range(NUM_DISTINCT_REQUESTS)]
    deadline = time.monotonic() + seconds

    def client(seed: int) -> Counter[str]:
        rng = random.Random(seed)
        outcomes: Counter[str] = Counter()
        while time.monotonic() < deadline:
            outcomes[send_random_request(url, expected_texts, rng)] += 1
        return outcomes

    resident_mib = []
    with ThreadPoolExecutor(num_clients) as pool:
        outcomes_by_client = pool.map(client, range(num_clients))
        while time.monotonic() < deadline:
            time.sleep(seconds / 10)
            resident_mib.append(round(gauges(url)["resident_memory_bytes"] / 2**20))
        all_outcomes = sum(outcomes_by_client, Counter())
    time.sleep(1)  # in which the server notices the last clients that hung up
    print(f"{dict(all_outcomes)}\nresident MiB: {resident_mib}\nat the end: {gauges(url)}")


def follow_stream(url: str, is_running: threading.Event, is_over: threading.Event) -> list[float]:
    """Reads a long stream until `is_over` is set, and returns the seconds between its chunks."""
    body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    arrivals = []
    with call(url, "/v1/completions", body) as connection:
        for _ in chunks(connection):
            arrivals.append(time.monotonic())
            is_running.set()
            if is_over.is_set():
                break
    return [later - earlier for earlier, later in pairwise(arrivals)]


def probe_health(url: str, is_over: threading.Event) -> list[float]:
    """Asks for /health ten times a second until `is_over` is set, and returns the seconds that each answer took."""
    answer_seconds = []
    while not is_over.wait(0.1):
        start = time.monotonic()
        with call(url, "/health") as connection:
            assert connection.getresponse().status == 200
        answer_seconds.append(time.monotonic() - start)
    return answer_seconds


def stall(url: str, num_prompt_tokens: int) -> None:
    """Sends a long prompt, and prints how long it held up a running stream and /health."""
    is_running = threading.Event()
    is_over = threading.Event()
    body = {"prompt": random.choices(range(100, 30_000), k=num_prompt_tokens), "max_tokens": 1}
    with ThreadPoolExecutor() as pool:
        gaps = pool.submit(follow_stream, url, is_running, is_over)
        answers = pool.submit(probe_health, url, is_over)
        is_running.wait(60)
        start = time.monotonic()
        try:
            with call(url, "/v1/completions", body) as connection:
                list(chunks(connection))
        finally:
            is_over.set()
        seconds = time.monotonic() - start
    longest_gap_seconds = max(gaps.result(), default=0)
    slowest_answer_ms = 1000 * max(answers.result(), default=0)
    print(
        f"prompt {seconds:.1f} s; longest stall {longest_gap_seconds:.2f} s; slowest /health {slowest_answer_ms:.0f} ms"
    )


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
