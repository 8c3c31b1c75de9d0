"""A real server process, driven by the openai and anthropic packages."""

import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import jsonschema
import numpy as np
import openai
import pytest
import tiny
import tokenizers
from servers import JSON_TEMPLATE, XML_TEMPLATE, serving, writes
from test_structured import SCHEMA

from braid import LLM, SamplingParams
from braid.cli import main

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("find", "keep")]
CALLS = "".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {{"name": "é", "tags": [1]}}}}\n</tool_call>\n'
    for name in ("find", "keep")
)
ARGUMENTS = {"name": "é", "tags": [1]}
SLOW = {"presence_penalty": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(saved, tmp_path_factory):
    """Its tokenizer adds a first token, which its template writes too."""
    folder = shutil.copytree(saved("qwen3-next")[1], tmp_path_factory.mktemp("served") / "model")
    tokenizer = tiny.byte_tokenizer()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 256)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("<|endoftext|>" + JSON_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serving(
        model, "--max-model-len", 512, "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}'
    ) as running:
        yield running


@pytest.fixture(scope="module")
def small(model):
    """With a key, an XML template, two places to run in and two to wait in."""
    flags = (
        "--api-key",
        "secret",
        "--max-num-seqs",
        2,
        "--max-num-queued-reqs",
        2,
        "--max-body-bytes",
        50_000,
        "--max-num-batched-tokens",
        16,
    )
    with serving(model, "--chat-template", XML_TEMPLATE, *flags) as running:
        yield running


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0, timeout=60)


def claude_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0, timeout=60)


def chat(server, text=None, **options):
    """The first choice, once it is the same streamed and not."""
    options = {"model": "tiny", "messages": HI, "seed": 5 if text is None else writes(text)} | options
    (choice,) = client_of(server).chat.completions.create(**options).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    chunks = list(client_of(server).chat.completions.create(**options, stream=True))
    for chunk in chunks:
        state.handle_chunk(chunk)
    (streamed,) = state.current_completion_snapshot.choices

    def essence(each):
        calls = [(call.function.name, call.function.arguments) for call in each.message.tool_calls or []]
        return (
            each.finish_reason,
            each.message.content or "",
            getattr(each.message, "reasoning", None),
            calls,
            each.logprobs and each.logprobs.content,
        )

    assert essence(streamed) == essence(choice)
    assert chunks[0].choices[0].delta.role == "assistant" and len({chunk.id for chunk in chunks}) == 1
    assert sum(chunk.choices[0].finish_reason is not None for chunk in chunks) == 1
    return choice


@pytest.mark.parametrize("logprobs", [False, True])
def test_e1_characters_in_several_tokens(server, logprobs):
    choice = chat(server, "a 🙂 жук", logprobs=logprobs, top_logprobs=2 * logprobs)
    assert choice.message.content == "a 🙂 жук"
    if logprobs:
        assert b"".join(bytes(each.bytes) for each in choice.logprobs.content) == "a 🙂 жук<|im_end|>".encode()
        assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}
    assert chat(server, "a 🙂", max_tokens=4, logprobs=logprobs).message.content == "a \ufffd"


def test_e2_stop_strings(server):
    for stop, expected in (("een bl", "red gr"), ("blue sky", "red green blue")):
        choice = chat(server, "red green blue", stop=stop)
        assert (choice.message.content, choice.finish_reason) == (expected, "stop")


def test_reasoning_and_calls_in_chat(server):
    choice = chat(server, f"<think>Hm</think>\n\nSure.\n{CALLS}", tools=TOOLS)
    message = choice.message
    assert (message.reasoning, message.reasoning_content, message.content, choice.finish_reason) == (
        "Hm",
        "Hm",
        "Sure.",
        "tool_calls",
    )
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [ARGUMENTS] * 2
    assert len({call.id for call in message.tool_calls}) == 2
    assert len(chat(server, CALLS, tools=TOOLS, parallel_tool_calls=False).message.tool_calls) == 1
    assert chat(server, CALLS, tools=TOOLS, tool_choice="none").message.content == CALLS
    assert chat(server, f"<think>{CALLS}", tools=TOOLS).finish_reason == "tool_calls"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "keep"}}])
def test_tool_choice_is_enforced(server, small, choice):
    bounded = [
        {
            "type": "function",
            "function": {
                "name": name,
                "parameters": SCHEMA | {"properties": SCHEMA["properties"] | {"name": {"enum": ["a", "b"]}}},
            },
        }
        for name in ("find", "keep")
    ]
    for each, text in ((server, "<tool_call>No."), (server, "<think>Hm</think>No."), (small, "Hm</think>No.")):
        result = chat(each, text, tools=bounded, tool_choice=choice)
        assert result.finish_reason == "tool_calls" and result.message.content is None
        for call in result.message.tool_calls:
            jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
            assert choice == "required" or call.function.name == "keep"
    text = "</think><tool_call>\n<function=keep>\n<parameter=name>\n<a>\n</parameter>\n"
    text += "<parameter=tags>\n[1]\n</parameter>\n</function>\n</tool_call>"
    assert json.loads(chat(small, text, tools=TOOLS, tool_choice=choice).message.tool_calls[0].function.arguments) == {
        "name": "<a>",
        "tags": [1],
    }


def test_a_constrained_turn_cannot_end_in_its_reasoning(small):
    assert chat(small, "Hm", tools=TOOLS, tool_choice="required", max_tokens=9).finish_reason == "length"


def test_response_formats(server):
    format = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
    for text in (None, "<think>{ x</think>nonsense"):
        jsonschema.validate(json.loads(chat(server, text, response_format=format).message.content), SCHEMA)
    assert chat(server, '{"a": [1]} and more', response_format={"type": "json_object"}).message.content == '{"a": [1]}'
    assert chat(server, extra_body={"structured_outputs": {"choice": ["yes"]}}).message.content == "yes"


def test_e7_a_call_that_is_cut_off_can_be_sent_back(server, small):
    for each, text in ((server, CALLS), (small, "</think><tool_call><function=find><parameter=name>abcdefgh")):
        choice = chat(each, text, tools=TOOLS, max_tokens=53)
        assert choice.finish_reason == "length" and choice.message.tool_calls[0].function.arguments.startswith(
            '{"name"'
        )
        history = [
            *HI,
            choice.message,
            {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "?"},
        ]
        assert chat(each, messages=history, tools=TOOLS, max_tokens=2).finish_reason == "length"


@pytest.mark.parametrize("seed", [0, 7])
def test_e11_several_seeded_choices(server, seed):
    client, common = client_of(server), {"model": "tiny", "temperature": 1, "max_tokens": 12}
    for create, text in (
        (lambda **more: client.completions.create(prompt="Once", **common, **more), lambda choice: choice.text),
        (
            lambda **more: client.chat.completions.create(messages=HI, **common, **more),
            lambda choice: choice.message.content,
        ),
    ):
        first, again, other = (create(n=4, seed=each) for each in (seed, seed, seed + 1))
        assert [choice.index for choice in first.choices] == [0, 1, 2, 3] and len(set(map(text, first.choices))) > 1
        assert first.choices == again.choices != other.choices
        assert first.usage.prompt_tokens == create().usage.prompt_tokens


def test_e12_echo_gives_the_logprobs_of_transformers(server, saved):
    tokens, client = tiny.random_tokens(10), client_of(server)
    expected = tiny.logits_of(saved("qwen3-next")[0], tokens)
    expected = expected - np.log(np.exp(expected).sum(-1, keepdims=True))
    results = client.completions.create(
        model="tiny", prompt=[tokens, tokens[:4]], echo=True, logprobs=1, max_tokens=1, temperature=0
    )
    lists = results.choices[0].logprobs
    assert len(lists.tokens) == len(lists.token_logprobs) == len(lists.top_logprobs) == len(lists.text_offset) == 11
    assert lists.token_logprobs[0] is None and len(results.choices[1].logprobs.tokens) == 5
    np.testing.assert_allclose(
        lists.token_logprobs[1:], [*expected[np.arange(9), tokens[1:]], expected[-1].max()], atol=5e-3
    )
    np.testing.assert_allclose([max(top.values()) for top in lists.top_logprobs[1:]], expected.max(-1), atol=5e-3)
    only = client.completions.create(
        model="tiny", prompt="abc", echo=True, logprobs=0, max_tokens=0, extra_body={"prompt_logprobs": 1}
    )
    assert (only.choices[0].text, only.usage.completion_tokens, len(only.choices[0].prompt_logprobs)) == ("abc", 0, 4)


def test_streamed_completions_end_with_usage(server):
    options = {
        "model": "tiny",
        "prompt": ["a", "b"],
        "n": 2,
        "seed": 1,
        "logprobs": 2,
        "extra_body": {"ignore_eos": True},
    }
    whole = client_of(server).completions.create(**options)
    *chunks, last = client_of(server).completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and last.usage == whole.usage and whole.usage.completion_tokens == 64
    for choice in whole.choices:
        assert (
            "".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == choice.index) == choice.text
        )


@pytest.mark.parametrize("stream", [False, True])
def test_e13_the_context_limit(server, stream):
    with pytest.raises(openai.BadRequestError, match=r"600 tokens.*maximum context length.*512") as error:
        client_of(server).completions.create(model="tiny", prompt=[1] * 600, stream=stream)
    assert error.value.code == "context_length_exceeded"
    messages = [{"role": "user", "content": "a" * 486}]
    for options in ({}, {"max_tokens": 32000}):
        choice = chat(server, "b" * 20, messages=messages, **options)
        assert (choice.message.content, choice.finish_reason) == ("b" * 6, "length")


def _open_request(server, **body):
    data, connection = (
        json.dumps(body).encode(),
        socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))),
    )
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nx-api-key: secret\r\nContent-Length: %d\r\n\r\n%b"
        % (len(data), data)
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [1, 900])
def test_e15_hang_ups_free_everything(small, stream, length):
    before = small.metrics()
    with ExitStack() as stack:
        for seed in range(4):
            stack.enter_context(
                _open_request(
                    small, prompt=tiny.random_tokens(length, seed + 4 * stream), max_tokens=1000, stream=stream, **SLOW
                )
            )
        small.wait_for(num_requests_running=1 + (length == 1), num_requests_waiting=3 - (length == 1))
        status, headers, _ = small.call("/v1/completions", {"prompt": "a"}, {"x-api-key": "secret"})
        assert (status, headers["Retry-After"], small.call("/health")[0]) == (503, "1", 200)
    small.wait_until_idle()
    assert small.metrics()["request_success_total"] == before["request_success_total"]
    assert chat(small, "</think>Hi").message.content == "Hi"


def test_a_stream_that_waits_gets_comments(small):
    body = {"prompt": tiny.random_tokens(600, 99), "max_tokens": 1, "stream": True, **SLOW}
    assert small.call("/v1/completions", body, {"x-api-key": "secret"})[2].startswith(": ping\n\n")


def test_e16_every_route_gives_the_same_prompt(server, model):
    expected = LLM(model).chat(HI, SamplingParams(max_tokens=1))[0].prompt_token_ids
    client, claude = client_of(server), claude_of(server)
    result = client.chat.completions.create(
        model="tiny", messages=HI, max_tokens=1, extra_body={"return_token_ids": True}
    )
    assert (
        expected.count(256) == 1
        and result.prompt_token_ids == server.call("/tokenize", {"messages": HI})[2]["tokens"] == expected
    )
    assert claude.messages.count_tokens(model="tiny", messages=HI).input_tokens == len(expected)
    assert claude.messages.create(model="tiny", messages=HI, max_tokens=1).usage.input_tokens == len(expected)
    assert client.responses.create(model="tiny", input="Hi", max_output_tokens=1).usage.input_tokens == len(expected)
    assert [client.completions.create(model="tiny", prompt=each).usage.prompt_tokens for each in ([1, 2], "ab")] == [
        2,
        3,
    ]


def prompt_text(server, **body):
    headers = {"x-api-key": "secret"}
    return server.call("/detokenize", server.call("/tokenize", body, headers)[2], headers)[2]["prompt"]


def test_e19_system_messages_anywhere(small):
    messages = [
        {"role": role, "content": f"text{number}"}
        for number, role in enumerate(("system", "developer", "user", "system"))
    ]
    assert chat(small, messages=messages, max_tokens=1).finish_reason == "length"
    earlier, whole = prompt_text(small, messages=messages[:3]), prompt_text(small, messages=messages)
    assert all(each["content"] in whole for each in messages) and whole.startswith(
        earlier.partition("<|im_start|>assistant")[0]
    )


def test_a_salt_keeps_caches_apart(server):
    def cached(**body):
        return server.call("/v1/completions", {"prompt": [9] * 100, **body})[2]["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="b"), cached(cache_salt="a")] == [
        0,
        96,
        0,
        0,
        96,
    ]
    assert server.call("/reset_prefix_cache", {})[0] == 200 and cached() == 0


def test_anthropic_messages(server):
    claude, tools = claude_of(server), [{"name": name, "input_schema": SCHEMA} for name in ("find", "keep")]
    options = {
        "model": "tiny",
        "max_tokens": 300,
        "tools": tools,
        "extra_body": {"seed": writes(f"<think>Hm</think>Sure.{CALLS}")},
    }
    system = [{"type": "text", "text": "Be brief. " * 9, "cache_control": {"type": "ephemeral"}}]
    billed = [[{"type": "text", "text": f"x-anthropic-billing-header: {number}"}, *system] for number in range(2)]
    whole = claude.beta.messages.create(
        messages=HI, system=billed[0], betas=["any"], metadata={"user_id": "a"}, **options
    )
    with claude.messages.stream(messages=HI, system=billed[1], **options) as stream:
        kinds = [event.type for event in stream if event.type.startswith(("message", "content_block_st"))]
        streamed = stream.get_final_message()
    assert kinds == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 4,
        "message_delta",
        "message_stop",
    ]
    for message in (whole, streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Hm", "Sure.", "tool_use")
        assert [(call.name, call.input) for call in calls] == [("find", ARGUMENTS), ("keep", ARGUMENTS)]
    assert streamed.usage.cache_read_input_tokens == whole.usage.input_tokens - streamed.usage.input_tokens > 90

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "ok"}]} for call in calls
    ]
    history = [*HI, {"role": "assistant", "content": whole.content}, {"role": "user", "content": results}]
    same = [
        *HI,
        {
            "role": "assistant",
            "content": "Sure.",
            "reasoning": "Hm",
            "tool_calls": [{"function": {"name": call.name, "arguments": json.dumps(call.input)}} for call in calls],
        },
    ]
    same += [{"role": "tool", "content": "ok"}] * 2
    assert (
        claude.messages.count_tokens(model="tiny", messages=history).input_tokens
        == server.call("/tokenize", {"messages": same})[2]["count"]
    )

    for more, reason in (
        ({"stop_sequences": ["c"]}, "stop_sequence"),
        ({"max_tokens": 2}, "max_tokens"),
        ({}, "end_turn"),
    ):
        message = claude.messages.create(
            **{"model": "tiny", "max_tokens": 9} | more, messages=HI, extra_body={"seed": writes("abc")}
        )
        assert message.stop_reason == reason and message.content[0].text == "abc"[: 3 - bool(more)]
    forced = claude.messages.create(messages=HI, tool_choice={"type": "tool", "name": "keep"}, **options)
    assert [block.name for block in forced.content if block.type == "tool_use"] == ["keep"]
    with pytest.raises(anthropic.BadRequestError, match="image") as error:
        claude.messages.create(messages=[{"role": "user", "content": [{"type": "image", "source": {}}]}], **options)
    assert error.value.body["type"] == "error"


def test_responses(server):
    client, tools = (
        client_of(server),
        [{"type": "function", **each["function"]} for each in TOOLS] + [{"type": "web_search"}],
    )
    options = {
        "model": "tiny",
        "instructions": "Be brief.",
        "tools": tools,
        "extra_body": {"seed": writes(f"<think>Hm</think>Sure.{CALLS}")},
    }
    whole = client.responses.create(input="Hi", **options)
    with client.responses.stream(input=HI, **options) as stream:
        assert [event.sequence_number for event in stream][:3] == [0, 1, 2]
        streamed = stream.get_final_response()
    for event in client.responses.create(input="Hi", stream=True, **options):
        type(event).model_validate(event.to_dict())
    for response in (whole, streamed):
        reasoning, _, *calls = response.output
        assert (response.status, reasoning.content[0].text, response.output_text) == ("completed", "Hm", "Sure.")
        assert [json.loads(call.arguments) for call in calls] == [ARGUMENTS] * 2
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in whole.output[2:]]
    cut = client.responses.create(input=[*HI, *whole.output, *results], max_output_tokens=3, **options)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert cut.usage.input_tokens > whole.usage.input_tokens + len(CALLS)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[]", "body"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0]",
        ),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "n:"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        ({"logit_bias": {"300": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}}}, "schema"),
        ({"structured_outputs": {"regex": 1}}, "structured_outputs.regex"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ],
)
def test_mistakes_get_a_400_that_names_them(server, body, words):
    status, _, reply = server.call(
        "/v1/chat/completions", body if isinstance(body, bytes) else {"messages": HI, "stream": True} | body
    )
    assert (
        status == 400
        and words in reply["error"]["message"]
        and reply["error"].keys() == {"message", "type", "param", "code"}
    )


def test_nulls_and_unknown_fields_are_ignored(server):
    extra = {"stop": None, "n": None, "mystery": 1, "top_k": -1, "stream_options": {"continuous_usage_stats": True}}
    extra["chat_template_kwargs"] = {"chat_template": "{{ 1 / 0 }}", "messages": []}
    assert chat(server, "ab", extra_body=extra).message.content == "ab"


def test_keys_limits_and_small_routes(small):
    key = {"Authorization": "Bearer secret"}
    assert [small.call(path)[0] for path in ("/v1/models", "/tokenizer_info", "/health", "/metrics", "/version")] == [
        401,
        401,
        200,
        200,
        200,
    ]
    assert small.call("/v1/models", headers={"Authorization": "Bearer é"})[0] == 401
    assert small.call("/v1/completions", {"prompt": "a" * 50_000}, key)[0] == 413
    assert small.call("/nowhere", headers=key)[2]["error"]["type"] == "not_found_error"
    assert small.call("/tokenizer_info", headers=key)[2]["eos_token"] == "<|im_end|>"
    assert [(each.id, each.max_model_len) for each in client_of(small).models.list()] == [("tiny", 1024)]
    with pytest.raises(openai.NotFoundError, match="served are tiny"):
        client_of(small).completions.create(model="other", prompt="a")


def test_metrics_count(server):
    before = server.metrics()
    client_of(server).completions.create(model="tiny", prompt=[1] * 5, max_tokens=9, logit_bias={"1": 100})
    change = {name: value - before[name] for name, value in server.metrics().items()}
    assert (change["prompt_tokens_total"], change["generation_tokens_total"], change["request_success_total"]) == (
        5,
        9,
        1,
    )
    assert change["spec_decode_num_accepted_tokens_total"] == 6 and change["inter_token_latency_seconds_count"] == 2
    assert change["time_to_first_token_seconds_count"] == change["e2e_request_latency_seconds_count"] == 1


@pytest.mark.parametrize(("timeout", "is_finished"), [(30, True), (0, False)])
def test_a_signal_lets_streams_finish_or_tells_them(model, timeout, is_finished):
    with serving(model, "--shutdown-timeout", timeout) as server, ThreadPoolExecutor() as pool:
        body = {"prompt": "a", "max_tokens": 60, "stream": True, **SLOW}
        running = pool.submit(server.call, "/v1/completions", body)
        server.wait_for(num_requests_running=1)
        server.process.send_signal(signal.SIGTERM)
        text = running.result()[2]
        assert ('"finish_reason":"length"' in text) == ('"error"' not in text) == is_finished
        assert server.process.wait(30) == 0


def test_bench_serve(server, capsys):
    assert (
        main(
            [
                "bench",
                "serve",
                server.url,
                "--max-concurrency",
                "3",
                "--random-input-len",
                "5",
                "--random-output-len",
                "9",
                "--json",
            ]
        )
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert report["requests"] == 6 and report["output_tokens_per_second"] * report["seconds"] == pytest.approx(54)
    assert main(["bench", "serve", "--base-url", f"{server.url}/v1", "--model", "other"]) == 1
    assert "404" in capsys.readouterr().err


def test_a_port_in_use_is_one_line(server, model, capsys):
    assert main(["serve", str(model), "--port", server.url.rpartition(":")[2]]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err
