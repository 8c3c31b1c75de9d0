"""Measure any OpenAI-style server under load from concurrent clients."""

import argparse
import http.client
import json
import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from braid.core import validation as check
from braid.errors import BraidError

_WORDS = """the of and to in is that for it with as was on be by at this have from or one had not but what all were when
we there can an your which their said if do will each about how up out them then she many some so these would other into
has more her two like him see time could no make than first been its who now people my made over did down only way"""
_TIMEOUT_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", nargs="?", help="the same as --base-url")
    add("--base-url", default="http://127.0.0.1:8000", metavar="URL", help="(default: %(default)s)")
    add("--model", help="by default the first that the server lists")
    add("--api-key", metavar="KEY")
    add("--max-concurrency", type=int, default=16, metavar="N", help="clients (default: %(default)s)")
    add("--num-prompts", type=int, metavar="N", help="requests; by default two for each client")
    add("--random-input-len", type=int, default=128, metavar="N", help="words of a prompt (default: %(default)s)")
    add("--random-output-len", type=int, default=128, metavar="N", help="tokens of a reply (default: %(default)s)")
    add("--seed", type=int, help="by default a new one, so that no prompt is cached")
    add("--json", action="store_true", help="print the figures as JSON")


@dataclass
class _Timing:
    began: float
    arrivals: list[float] = field(default_factory=list)
    usage: dict[str, int] = field(default_factory=dict)
    error: str = ""


class _Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._url, self._headers = url, {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}

    @contextmanager
    def request(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        try:
            parts = urlsplit(self._url)
            if parts.scheme not in ("http", "https"):
                raise BraidError("a URL begins with http:// or https://")
            kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
            with closing(kind(parts.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                target = f"{parts.path.rstrip('/').removesuffix('/v1')}/v1/{path}"
                connection.request("POST" if body else "GET", target, body and json.dumps(body), self._headers)
                if (response := connection.getresponse()).status != 200:
                    raise BraidError(f"status {response.status}: {response.read(300).decode(errors='replace')}")
                yield response
        except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
            raise BraidError(f"{self._url}: {error}") from None

    def complete(self, body: dict[str, Any]) -> _Timing:
        timing = _Timing(time.perf_counter())
        try:
            with self.request("completions", body) as response:
                for line in response:
                    if line.startswith(b"data:") and b"[DONE]" not in line[:14]:
                        if "error" in (chunk := json.loads(line[5:])):
                            raise BraidError(json.dumps(chunk["error"]))
                        timing.arrivals += [time.perf_counter()] * bool(chunk.get("choices"))
                        timing.usage = chunk.get("usage") or timing.usage
            timing.error = "" if timing.arrivals else "the stream had no tokens"
        except BraidError as error:
            timing.error = str(error)
        return timing


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return (
        dict(
            zip(
                ("median", "p90", "p99", "max"),
                (1000 * np.percentile(seconds, [50, 90, 99, 100])).tolist(),
                strict=True,
            )
        )
        if seconds
        else {}
    )


def run(parsed: argparse.Namespace) -> None:
    clients = check.integer("--max-concurrency", parsed.max_concurrency, 1, 4096)
    count = check.integer("--num-prompts", 2 * clients if parsed.num_prompts is None else parsed.num_prompts, 1)
    num_words = check.integer("--random-input-len", parsed.random_input_len, 1)
    server, rng, model = (
        _Server(parsed.url or parsed.base_url, parsed.api_key),
        random.Random(parsed.seed),
        parsed.model,
    )
    if model is None:
        with server.request("models") as response:
            model = json.load(response)["data"][0]["id"]
    common = {
        "model": model,
        "max_tokens": check.integer("--random-output-len", parsed.random_output_len, 1),
        "temperature": 1.0,
    }
    common |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    bodies = [common | {"prompt": " ".join(rng.choices(_WORDS.split(), k=num_words))} for _ in range(count)]
    began = time.perf_counter()
    with ThreadPool(clients) as pool:  # unlike an executor, it does not wait for its threads after Ctrl-C
        timings = pool.map(server.complete, bodies, chunksize=1)
    seconds, done = time.perf_counter() - began, [each for each in timings if not each.error]
    report: dict[str, Any] = {
        "requests": len(done),
        "failed": count - len(done),
        "seconds": seconds,
        "requests_per_second": len(done) / seconds,
        "prompt_tokens_per_second": sum(each.usage.get("prompt_tokens", 0) for each in done) / seconds,
        "output_tokens_per_second": sum(each.usage.get("completion_tokens", len(each.arrivals)) for each in done)
        / seconds,
        "time_to_first_token_ms": _percentiles([each.arrivals[0] - each.began for each in done]),
        "inter_token_latency_ms": _percentiles([gap for each in done for gap in np.diff(each.arrivals)]),
    }
    if parsed.json:
        print(json.dumps(report, indent=1))
    for name, value in () if parsed.json else report.items():
        text = (
            ", ".join(f"{key} {each:.1f}" for key, each in value.items())
            if isinstance(value, dict)
            else round(value, 2)
        )
        print(f"{name.replace('_', ' '):28}{text}")
    if failed := [each.error for each in timings if each.error]:
        raise BraidError(f"{len(failed)} of {count} requests failed; the first: {failed[0]}")
