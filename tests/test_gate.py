"""What stands between a client and the routes: limits on connections and bodies, origins, and the log."""

import asyncio
import http.client
import json
import re
import threading
from contextlib import ExitStack, suppress

import anthropic
import pytest
from servers import serving
from starlette.requests import Request

from braid.server import bodies, request_log
from braid.server.bodies import Uploads, parse_body
from braid.server.errors import ApiError
from braid.server.lanes import Lanes
from braid.server.request_log import Entry, without_quotations

SHORT = {"prompt": "a", "max_tokens": 1}
SECRET = "swordfish"
TEMPLATE = (
    "{% for m in messages %}{% if 'fish' in m.content %}{{ raise_exception('I will not say ' + m.content) }}{% endif %}"
    "{% if preserve_thinking %}{{ m.reasoning_content }}{% endif %}{{ m.content }}{% endfor %}"
)
USUAL_BODY_BYTES = 2**23


@pytest.fixture(scope="module")
def server(folder):
    """A server with no key, two places for requests, and little patience with connections."""
    flags = ["--max-num-seqs=2", "--max-num-queued-reqs=0", "--any-model-name", "--scheduling-policy=priority"]
    flags += ["--allowed-origins", '["https://friend.example"]', "--chat-template", TEMPLATE, "--keep-reasoning"]
    constants = {
        "server.connection.HEAD_SECONDS": 1,
        "server.connection.IDLE_SECONDS": 1,
        "server.connection.CHECK_SECONDS": 0.1,
    }
    with serving(folder, *flags, constants=constants) as running:
        yield running


def head(method_and_path, *headers):
    return "\r\n".join([f"{method_and_path} HTTP/1.1", "Host: a", *headers, "", ""]).encode()


def status_from(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status


def read_to_the_end(connection):
    """Returns all that the server sends before it closes the connection, and times out if it never does."""
    received = b""
    with connection, suppress(ConnectionResetError):
        while piece := connection.recv(2**16):
            received += piece
    return received


def test_connections_that_say_too_little_are_closed(server):
    silent = server.connect()
    half_a_head = server.connect(b"GET /health HTTP/1.1\r\nHo")
    idle = server.connect(head("GET /health"))
    refused = server.connect(head("POST /nowhere", "Content-Length: 9"))
    assert status_from(refused) == 404
    refused.sendall(b"{")
    assert read_to_the_end(silent) == read_to_the_end(half_a_head) == read_to_the_end(refused) == b""
    assert read_to_the_end(idle).startswith(b"HTTP/1.1 200")


def test_a_request_may_outlast_the_limits_on_its_connection(server):
    body = {"prompt": "a", "max_tokens": 75, "presence_penalty": 2, "ignore_eos": True}  # 1.5 seconds or more
    assert server.call("/v1/completions", body)[2]["usage"]["completion_tokens"] == 75


@pytest.mark.parametrize(("excess", "status"), [(0, 200), (1, 431)])
def test_a_head_has_a_largest_size(server, excess, status):
    padding = 2**16 + excess - len(head("GET /health", "Cookie: "))
    with server.connect(head("GET /health", "Cookie: " + "a" * padding)) as connection:
        assert status_from(connection) == status


def test_pipelined_requests_are_answered_up_to_a_limit(server):
    assert read_to_the_end(server.connect(head("GET /health") * 64)).count(b"HTTP/1.1 200") == 64
    assert read_to_the_end(server.connect(head("GET /health") * 65)) == b""


def test_a_hang_up_ends_a_request_that_has_others_behind_it(server):
    body = json.dumps({"prompt": "a", "max_tokens": 900, "presence_penalty": 2, "ignore_eos": True}).encode()
    first = head("POST /v1/completions", "x-request-id: left-early", f"Content-Length: {len(body)}") + body
    with server.connect(first + head("GET /health")):
        server.wait_for(num_requests_running=1)
    assert "the client hung up" in server.line_with("left-early")
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("route", "status"), [("GET /health", 200), ("POST /health", 405), ("POST /reset_prefix_cache", 200)]
)
def test_a_route_that_takes_no_body_waits_for_none(server, route, status):
    with server.connect(head(route, "Content-Length: 1000")) as connection:
        assert status_from(connection) == status


def test_uploads_hold_no_places(server):
    with ExitStack() as stack:
        for _ in range(3):
            upload = server.connect(head("POST /v1/completions", "Content-Length: 9", "Expect: 100-continue"))
            assert stack.enter_context(upload).recv(100).startswith(b"HTTP/1.1 100")
        assert server.call("/v1/completions", SHORT)[0] == 200


def test_uploads_share_a_budget_that_small_bodies_are_free_of(monkeypatch):
    monkeypatch.setattr(bodies, "_MIN_UPLOAD_BUDGET", 0)
    uploads = Uploads(max_body_bytes=2**16)

    async def upload(num_bytes, *, ends):
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": bytes(num_bytes), "more_body": not ends})
        return len(await uploads.read(Request({"type": "http", "headers": []}, messages.get)))

    async def run():
        stalled = [asyncio.create_task(upload(2**16, ends=False)) for _ in range(4)]
        await asyncio.sleep(0)
        with pytest.raises(ApiError, match="262,144 bytes of bodies are arriving"):
            await upload(2**14 + 1, ends=True)
        assert await upload(2**14, ends=True) == 2**14
        stalled[0].cancel()
        await asyncio.wait(stalled[:1])
        assert await upload(2**16, ends=True) == 2**16

    asyncio.run(run())


def test_large_bodies_share_a_budget_while_they_are_served():
    uploads = Uploads(USUAL_BODY_BYTES)
    for _ in range(2):
        with ExitStack() as served:
            for _ in range(32):
                served.enter_context(uploads.serving(USUAL_BODY_BYTES))
            served.enter_context(uploads.serving(2**20 - 1))
            with pytest.raises(ApiError, match="being served"):
                served.enter_context(uploads.serving(2**20))


@pytest.mark.parametrize("num_bytes", [2**16, 2**20])
def test_work_on_a_small_body_does_not_wait_for_that_on_larger_ones(num_bytes):
    lanes = Lanes()
    small_one_has_run = threading.Event()

    async def run():
        with Uploads(USUAL_BODY_BYTES).serving(num_bytes):
            large = [asyncio.create_task(lanes.run(lambda: small_one_has_run.wait(5))) for _ in range(8)]
        await asyncio.sleep(0)
        await lanes.run(small_one_has_run.set)
        assert all(await asyncio.gather(*large))

    asyncio.run(run())


def test_an_unread_response_keeps_its_place(server):
    body = json.dumps({"input": "a", "max_output_tokens": 1, "user": "a" * 8_000_000}).encode()
    heads = [head("POST /v1/responses", f"Content-Length: {len(body)}", f"x-request-id: unread-{n}") for n in range(2)]
    with server.connect(heads[0] + body) as first, server.connect(heads[1] + body) as second:
        assert first.recv(12) == second.recv(12) == b"HTTP/1.1 200"
        assert server.call("/v1/completions", SHORT)[0] == 503
    assert server.line_with("id unread-0") and server.line_with("id unread-1")
    assert server.call("/v1/completions", SHORT)[0] == 200


def test_an_object_has_a_largest_number_of_fields(server):
    status, _, reply = server.call("/v1/completions", SHORT | {str(number): 1 for number in range(2**14)})
    assert (status, reply["error"]["message"]) == (400, "the body: Value error, there are more than 16384 fields")


def test_arrays_inside_the_arguments_of_calls_are_limited(server):
    call = {"id": "a", "type": "function", "function": {"name": "a", "arguments": json.dumps({"a": [[]] * 100_000})}}
    messages = [{"role": "assistant", "tool_calls": [call] * 3}, {"role": "user", "content": "a"}]
    status, _, reply = server.call("/v1/chat/completions", {"messages": messages})
    assert status == 400
    assert "262,144 opening brackets" in reply["error"]["message"]


def test_the_flag_keeps_reasoning_unless_a_request_says_otherwise(server):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "12345"}]}
    items = [{"role": "user", "content": "a"}, thought, {"role": "assistant", "content": "b"}]
    counts = []
    for context in ("auto", "current_turn"):
        body = {"input": [*items, {"role": "user", "content": "c"}], "reasoning": {"context": context}}
        counts.append(server.call("/v1/responses/input_tokens", body)[2]["input_tokens"])
    assert counts[0] == counts[1] + 5


@pytest.mark.parametrize(
    ("item", "limit", "kind"),
    [(b"[]", 2**17 - 1, "arrays and objects"), (b'"\\\\"', 2**19, "strings and keys"), (b"0", 2**21, "values")],
)
def test_the_values_of_a_body_are_limited(item, limit, kind):
    def listed(count):
        return b"[" + b",".join([item] * count) + b"]"

    assert len(parse_body(listed(limit), USUAL_BODY_BYTES)) == limit
    with pytest.raises(ApiError, match=kind):
        parse_body(listed(limit + 1), USUAL_BODY_BYTES)
    assert len(parse_body(listed(limit + 1), 2 * USUAL_BODY_BYTES)) == limit + 1


def test_json_inside_a_string_is_one_value():
    given = ["\\", '\\"' + '{"a": [1]},' * 300_000]
    assert parse_body(json.dumps(given).encode(), USUAL_BODY_BYTES) == given


def test_large_bodies_get_the_answers_of_small_ones(server):
    padding = {"user": "a" * 100_000}
    assert server.call("/v1/completions", SHORT | padding)[0] == 200
    mistake = SHORT | {"temperature": "hot"}
    assert server.call("/v1/completions", mistake | padding)[::2] == server.call("/v1/completions", mistake)[::2]
    assert server.call("/v1/completions", {"prompt": [[]] * 200_000})[0] == 413
    _, _, reply = server.call("/v1/completions", {"prompt": [1] * 1_000_000})
    assert reply["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        ("http://localhost:3000", 200),
        ("http://app.localhost", 200),
        ("http://127.0.0.2", 200),
        ("http://[::1]:80", 200),
        ("https://friend.example", 200),
        ("http://friend.example", 403),
        ("http://localhost.page.example", 403),
        ("http://127.0.0.1.page.example", 403),
        ("http://[", 403),
        ("null", 403),
    ],
)
def test_origins(server, origin, status):
    assert server.call("/v1/completions", SHORT, {"Origin": origin, "Content-Type": "application/json"})[0] == status
    assert server.call("/reset_prefix_cache", b"", {"Origin": origin})[0] == status


def test_a_program_may_name_any_host_and_any_model(server):
    status, _, _ = server.call("/v1/completions", SHORT | {"model": "other"}, {"Host": "proxy.example"})
    assert status == 200


def test_a_404_lists_the_routes(server):
    status, _, reply = server.call("/chat/completions", SHORT)
    assert status == 404
    assert re.search("POST /chat/completions.*POST /v1/chat/completions.*GET /health", reply["error"]["message"])


def test_anthropics_client_finds_the_id_that_the_log_has(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    message = client.messages.create(model="tiny", max_tokens=1, messages=[{"role": "user", "content": "Hi"}])
    assert "POST /v1/messages 200" in server.line_with(message._request_id)


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_has_the_counts_the_speeds_and_new_unknown_fields(server, stream):
    body = {"prompt": [5] * 70, "max_tokens": 7, "ignore_eos": True, "stream": stream, "cache_salt": f"salt-{stream}"}
    lines = []
    for number in range(2):
        request_id = f"counted-{stream}-{number}"
        server.call("/v1/completions", body | {f"novelty_{stream}": 1}, {"x-request-id": request_id})
        lines.append(server.line_with(request_id))
    speed = r"at [\d.]+ tokens/s"
    for line, num_cached in zip(lines, (0, 64), strict=True):
        assert re.search(rf"200 .*; 70 prompt tokens \({num_cached} cached\) {speed}, 7 new tokens {speed};", line)
    assert ["novelty" in line for line in lines] == [True, False]


def test_the_log_has_neither_a_clients_text_nor_its_control_characters(server):
    mistakes = [
        {"messages": [{"role": "user", "content": SECRET}]},
        {"messages": [{"role": SECRET, "content": SECRET}]},
        {"messages": [{"role": "user", "content": [{"type": SECRET}]}]},
        {"messages": [{"role": "user", "content": "a"}], "structured_outputs": {"regex": f"({SECRET}"}},
    ]
    for number, body in enumerate(mistakes):
        assert server.call("/v1/chat/completions", body, {"x-request-id": f"mistake-{number}"})[0] == 400
        assert re.search(r" 400 in \S+ s; \w.*; id", server.line_with(f"mistake-{number}"))
    assert "template" in server.line_with("mistake-0")
    server.call("/health")
    server.call("/metrics")
    server.call(f"/a%0Ab%1B%5B2J%E2%80%A8?{SECRET}", headers={"x-request-id": "odd\x9b"})
    assert server.line_with("odd\\x9b").startswith("braid: GET /a\\nb\\x1b[2J\\u2028 404")
    assert not re.search(f"{SECRET}|GET /health 200|GET /metrics 200", "".join(server.log))


@pytest.mark.parametrize(
    ("message", "logged"),
    [
        ("the model's template failed: it says so", "the model's template failed"),
        ("tools[0].type: 'a' or \"it's: b\" is no type: try c", "tools[0].type: '...' is no type"),
        ("stop must be a list, not 'cut sho", "stop must be a list, not '...'"),
    ],
)
def test_reasons_lose_their_quotations(message, logged):
    assert without_quotations(message) == logged


def test_unknown_fields_are_logged_once_and_not_without_end(monkeypatch):
    def logged(names):
        entry = Entry()
        entry.note_unknown(names)
        return re.findall(r"field_\d+", entry.line("POST /", 200, "id"))

    monkeypatch.setattr(request_log, "_unknown_fields", request_log._UnknownFields())
    assert logged(["field_0", "field_0"]) == ["field_0"]
    assert logged(["field_0", "field_1"]) == ["field_1"]
    assert sum(len(logged([f"field_{number}"])) for number in range(2, 5000)) == 998
