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
_MAX_CLIENTS = 4096
_MAX_ERROR_BYTES = 300  # of a response's body, in a message
_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "max": 100}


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
    """What became of one request. Its times are by `time.perf_counter`."""

    began: float
    arrivals: list[float] = field(default_factory=list)  # of the events that had a choice
    usage: dict[str, int] = field(default_factory=dict)
    error: str = ""

    @property
    def num_output_tokens(self) -> int:
        """The count that the server gave, or else one token for each event."""
        return self.usage.get("completion_tokens", len(self.arrivals))


class _Client:
    """Calls one server, with a connection of its own for each request."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = url
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def first_model(self) -> Any:
        """Returns the name of the first model that the server lists."""
        with self._request("GET", "models") as response:
            return json.load(response)["data"][0]["id"]

    def complete(self, body: dict[str, Any]) -> _Timing:
        """Streams one completion, and returns its timing. A failure is not raised, but noted there."""
        timing = _Timing(began=time.perf_counter())
        try:
            with self._request("POST", "completions", json.dumps(body)) as response:
                for chunk in _chunks_of(response):
                    if chunk.get("choices"):
                        timing.arrivals.append(time.perf_counter())
                    if chunk.get("usage"):
                        timing.usage = chunk["usage"]
            if not timing.arrivals:
                timing.error = "the stream had no tokens"
        except BraidError as error:
            timing.error = str(error)
        return timing

    @contextmanager
    def _request(self, method: str, path: str, body: str | None = None) -> Iterator[http.client.HTTPResponse]:
        """Yields a successful response. What fails, here or in reading the response, becomes a `BraidError`."""
        try:
            parts = urlsplit(self._url)
            if parts.scheme not in ("http", "https"):
                raise BraidError("a URL begins with http:// or https://")
            connection_type = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
            root = parts.path.rstrip("/").removesuffix("/v1")
            with closing(connection_type(parts.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                connection.request(method, f"{root}/v1/{path}", body, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    explanation = response.read(_MAX_ERROR_BYTES).decode(errors="replace")
                    raise BraidError(f"status {response.status}: {explanation}")
                yield response
        except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
            raise BraidError(f"{self._url}: {error}") from None


def _chunks_of(response: http.client.HTTPResponse) -> Iterator[Any]:
    """Yields the JSON of each server-sent event, and raises if one is an error."""
    for line in response:
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:")
        if data.lstrip().startswith(b"[DONE]"):
            continue
        chunk = json.loads(data)
        if "error" in chunk:
            raise BraidError(json.dumps(chunk["error"]))
        yield chunk


def run(parsed: argparse.Namespace) -> None:
    """Sends random prompts from concurrent clients, and prints the throughput and the latencies."""
    num_clients = check.integer("--max-concurrency", parsed.max_concurrency, 1, _MAX_CLIENTS)
    num_requests = 2 * num_clients
    if parsed.num_prompts is not None:
        num_requests = check.integer("--num-prompts", parsed.num_prompts, 1)
    num_words = check.integer("--random-input-len", parsed.random_input_len, 1)
    client = _Client(parsed.url or parsed.base_url, parsed.api_key)
    common_fields = {
        "model": client.first_model() if parsed.model is None else parsed.model,
        "max_tokens": check.integer("--random-output-len", parsed.random_output_len, 1),
        "temperature": 1.0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    rng = random.Random(parsed.seed)
    prompts = [" ".join(rng.choices(_WORDS.split(), k=num_words)) for _ in range(num_requests)]
    bodies = [common_fields | {"prompt": prompt} for prompt in prompts]

    began = time.perf_counter()
    with ThreadPool(num_clients) as pool:  # unlike an executor, it does not wait for its threads after Ctrl-C
        timings = pool.map(client.complete, bodies, chunksize=1)
    report = _report(timings, seconds=time.perf_counter() - began)

    print(json.dumps(report, indent=1) if parsed.json else _as_text(report))
    if errors := [timing.error for timing in timings if timing.error]:
        raise BraidError(f"{len(errors)} of {num_requests} requests failed; the first: {errors[0]}")


def _report(timings: list[_Timing], seconds: float) -> dict[str, Any]:
    """Returns the figures of the requests that succeeded."""
    done = [timing for timing in timings if not timing.error]
    return {
        "requests": len(done),
        "failed": len(timings) - len(done),
        "seconds": seconds,
        "requests_per_second": len(done) / seconds,
        "prompt_tokens_per_second": sum(timing.usage.get("prompt_tokens", 0) for timing in done) / seconds,
        "output_tokens_per_second": sum(timing.num_output_tokens for timing in done) / seconds,
        "time_to_first_token_ms": _percentiles_ms([timing.arrivals[0] - timing.began for timing in done]),
        "inter_token_latency_ms": _percentiles_ms([gap for timing in done for gap in np.diff(timing.arrivals)]),
    }


def _percentiles_ms(seconds: list[float]) -> dict[str, float]:
    if not seconds:
        return {}
    return {name: 1000 * float(np.percentile(seconds, percent)) for name, percent in _PERCENTILES.items()}


def _as_text(report: dict[str, Any]) -> str:
    lines = []
    for name, value in report.items():
        if isinstance(value, dict):
            text = ", ".join(f"{percentile} {milliseconds:.1f}" for percentile, milliseconds in value.items())
        else:
            text = str(round(value, 2))
        lines.append(f"{name.replace('_', ' '):28}{text}")
    return "\n".join(lines)
