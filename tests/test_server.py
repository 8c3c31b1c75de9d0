"""A real server process, driven by the openai and anthropic packages."""

import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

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
SLOW = {"presence_penalty": 2, "ignore_eos": True}  # the test server takes its time over such a request
KEY = {"x-api-key": "secret"}


@pytest.fixture(scope="module")
def model(saved, tmp_path_factory):
    """A tiny model whose tokenizer adds a first token that its template writes too."""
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
    """A server with a JSON template, which speculates."""
    speculation = '{"method": "ngram", "num_speculative_tokens": 3}'
    with serving(model, "--max-model-len=512", "--speculative-config", speculation) as running:
        yield running


@pytest.fixture(scope="module")
def small(model):
    """A server with a key, an XML template, two places to run in and two to wait in."""
    limits = ["--max-num-seqs=2", "--max-num-queued-reqs=2", "--max-body-bytes=50000", "--max-num-batched-tokens=16"]
    with serving(model, "--chat-template", XML_TEMPLATE, "--api-key=secret", *limits) as running:
        yield running


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0, timeout=60)


def claude_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0, timeout=60)


def essence(choice):
    """Returns what must be the same in a streamed choice and an unstreamed one."""
    message = choice.message
    return {
        "finish_reason": choice.finish_reason,
        "content": message.content or "",
        "reasoning": getattr(message, "reasoning", None),
        "calls": [(call.function.name, call.function.arguments) for call in message.tool_calls or []],
        "logprobs": choice.logprobs.content if choice.logprobs else None,
    }


def chat(server, text=None, **options):
    """Has the model write the text, and returns the one choice, once it has proved the same streamed and not."""
    options = {"model": "tiny", "messages": HI, "seed": 5 if text is None else writes(text)} | options
    (choice,) = client_of(server).chat.completions.create(**options).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    chunks = list(client_of(server).chat.completions.create(**options, stream=True))
    for chunk in chunks:
        state.handle_chunk(chunk)
    (streamed,) = state.current_completion_snapshot.choices
    assert essence(streamed) == essence(choice)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert len({chunk.id for chunk in chunks}) == 1
    assert sum(chunk.choices[0].finish_reason is not None for chunk in chunks) == 1
    return choice


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_character_may_span_several_tokens(server, logprobs):
    choice = chat(server, "a 🙂 жук", logprobs=logprobs, top_logprobs=2 if logprobs else 0)
    assert choice.message.content == "a 🙂 жук"
    if logprobs:
        assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == "a 🙂 жук<|im_end|>".encode()
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
    assert chat(server, "a 🙂", max_tokens=4, logprobs=logprobs).message.content == "a \ufffd"


def test_stop_strings(server):
    for stop, expected in (("een bl", "red gr"), ("blue sky", "red green blue")):
        choice = chat(server, "red green blue", stop=stop)
        assert (choice.message.content, choice.finish_reason) == (expected, "stop")


def test_reasoning_and_calls_in_chat(server):
    choice = chat(server, f"<think>Hm</think>\n\nSure.\n{CALLS}", tools=TOOLS)
    message = choice.message
    assert message.reasoning == "Hm"
    assert message.reasoning_content == "Hm"
    assert message.content == "Sure."
    assert choice.finish_reason == "tool_calls"
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [ARGUMENTS] * 2
    assert len({call.id for call in message.tool_calls}) == 2
    assert len(chat(server, CALLS, tools=TOOLS, parallel_tool_calls=False).message.tool_calls) == 1
    assert chat(server, CALLS, tools=TOOLS, tool_choice="none").message.content == CALLS
    assert chat(server, f"<think>{CALLS}", tools=TOOLS).finish_reason == "tool_calls"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "keep"}}])
def test_tool_choice_is_enforced(server, small, choice):
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"name": {"enum": ["a", "b"]}}}
    bounded = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in ("find", "keep")]
    for running, text in ((server, "<tool_call>No."), (server, "<think>Hm</think>No."), (small, "Hm</think>No.")):
        result = chat(running, text, tools=bounded, tool_choice=choice)
        assert result.finish_reason == "tool_calls"
        assert result.message.content is None
        for call in result.message.tool_calls:
            jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
            if choice != "required":
                assert call.function.name == "keep"
    text = (
        "</think><tool_call>\n<function=keep>\n<parameter=name>\n<a>\n</parameter>\n"
        "<parameter=tags>\n[1]\n</parameter>\n</function>\n</tool_call>"
    )
    call = chat(small, text, tools=TOOLS, tool_choice=choice).message.tool_calls[0]
    assert json.loads(call.function.arguments) == {"name": "<a>", "tags": [1]}


def test_a_constrained_turn_cannot_end_in_its_reasoning(small):
    assert chat(small, "Hm", tools=TOOLS, tool_choice="required", max_tokens=9).finish_reason == "length"


def test_response_formats(server):
    format = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
    for text in (None, "<think>{ x</think>nonsense"):
        jsonschema.validate(json.loads(chat(server, text, response_format=format).message.content), SCHEMA)
    assert chat(server, '{"a": [1]} and more', response_format={"type": "json_object"}).message.content == '{"a": [1]}'
    assert chat(server, extra_body={"structured_outputs": {"choice": ["yes"]}}).message.content == "yes"


def test_a_call_that_is_cut_off_can_be_sent_back(server, small):
    for running, text in ((server, CALLS), (small, "</think><tool_call><function=find><parameter=name>abcdefgh")):
        choice = chat(running, text, tools=TOOLS, max_tokens=53)
        call = choice.message.tool_calls[0]
        assert choice.finish_reason == "length"
        assert call.function.arguments.startswith('{"name"')
        history = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "?"}]
        assert chat(running, messages=history, tools=TOOLS, max_tokens=2).finish_reason == "length"


@pytest.mark.parametrize("seed", [0, 7])
@pytest.mark.parametrize("is_chat", [False, True])
def test_seeded_choices_differ_and_can_be_repeated(server, is_chat, seed):
    client = client_of(server)
    common = {"model": "tiny", "temperature": 1, "max_tokens": 12}
    if is_chat:
        create = partial(client.chat.completions.create, messages=HI, **common)
    else:
        create = partial(client.completions.create, prompt="Once", **common)
    first = create(n=4, seed=seed)
    texts = {choice.message.content if is_chat else choice.text for choice in first.choices}
    assert [choice.index for choice in first.choices] == [0, 1, 2, 3]
    assert len(texts) > 1
    assert create(n=4, seed=seed).choices == first.choices
    assert create(n=4, seed=seed + 1).choices != first.choices
    assert first.usage.prompt_tokens == create().usage.prompt_tokens


def test_echo_gives_the_logprobs_of_transformers(server, saved):
    tokens = tiny.random_tokens(10)
    logits = tiny.logits_of(saved("qwen3-next")[0], tokens)
    expected = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    results = client_of(server).completions.create(
        model="tiny", prompt=[tokens, tokens[:4]], echo=True, logprobs=1, max_tokens=1, temperature=0
    )
    lists = results.choices[0].logprobs
    for values in (lists.tokens, lists.token_logprobs, lists.top_logprobs, lists.text_offset):
        assert len(values) == 11
    assert lists.token_logprobs[0] is None
    assert len(results.choices[1].logprobs.tokens) == 5
    of_prompt = expected[np.arange(9), tokens[1:]]
    np.testing.assert_allclose(lists.token_logprobs[1:], [*of_prompt, expected[-1].max()], atol=5e-3)
    np.testing.assert_allclose([max(top.values()) for top in lists.top_logprobs[1:]], expected.max(axis=-1), atol=5e-3)


def test_an_echo_with_no_new_tokens(server):
    result = client_of(server).completions.create(
        model="tiny", prompt="abc", echo=True, logprobs=0, max_tokens=0, extra_body={"prompt_logprobs": 1}
    )
    assert result.choices[0].text == "abc"
    assert result.usage.completion_tokens == 0
    assert len(result.choices[0].prompt_logprobs) == 4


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
    assert last.choices == []
    assert last.usage == whole.usage
    assert whole.usage.completion_tokens == 64
    pieces = [chunk.choices[0] for chunk in chunks]
    for choice in whole.choices:
        assert "".join(piece.text for piece in pieces if piece.index == choice.index) == choice.text


@pytest.mark.parametrize("stream", [False, True])
def test_the_context_limit(server, stream):
    with pytest.raises(openai.BadRequestError, match=r"600 tokens.*maximum context length.*512") as error:
        client_of(server).completions.create(model="tiny", prompt=[1] * 600, stream=stream)
    assert error.value.code == "context_length_exceeded"
    messages = [{"role": "user", "content": "a" * 486}]
    for options in ({}, {"max_tokens": 32000}):
        choice = chat(server, "b" * 20, messages=messages, **options)
        assert (choice.message.content, choice.finish_reason) == ("b" * 6, "length")


def open_request(server, **body):
    """Sends a request for a completion, and returns its socket with the reply unread."""
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nx-api-key: secret\r\nContent-Length: {len(data)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port))
    connection.sendall(head.encode() + data)
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("prompt_length", "num_running"), [(1, 2), (900, 1)])
def test_hang_ups_free_everything(small, stream, prompt_length, num_running):
    before = small.metrics()
    seeds = range(4, 8) if stream else range(4)  # so that no prompt is found in the cache
    with ExitStack() as connections:
        for seed in seeds:
            prompt = tiny.random_tokens(prompt_length, seed)
            connections.enter_context(open_request(small, prompt=prompt, max_tokens=1000, stream=stream, **SLOW))
        small.wait_for(num_requests_running=num_running, num_requests_waiting=4 - num_running)
        status, headers, _ = small.call("/v1/completions", {"prompt": "a"}, KEY)
        assert status == 503
        assert headers["Retry-After"] == "1"
        assert small.call("/health")[0] == 200
    small.wait_until_idle()
    assert small.metrics()["request_success_total"] == before["request_success_total"]
    assert chat(small, "</think>Hi").message.content == "Hi"


def test_a_stream_that_waits_gets_comments(small):
    body = {"prompt": tiny.random_tokens(600, 99), "max_tokens": 1, "stream": True, **SLOW}
    assert small.call("/v1/completions", body, KEY)[2].startswith(": ping\n\n")


def test_every_route_gives_the_same_prompt(server, model):
    expected = LLM(model).chat(HI, SamplingParams(max_tokens=1))[0].prompt_token_ids
    client = client_of(server)
    claude = claude_of(server)
    result = client.chat.completions.create(
        model="tiny", messages=HI, max_tokens=1, extra_body={"return_token_ids": True}
    )
    assert expected.count(256) == 1
    assert result.prompt_token_ids == expected
    assert server.call("/tokenize", {"messages": HI})[2]["tokens"] == expected
    assert claude.messages.count_tokens(model="tiny", messages=HI).input_tokens == len(expected)
    assert claude.messages.create(model="tiny", messages=HI, max_tokens=1).usage.input_tokens == len(expected)
    assert client.responses.create(model="tiny", input="Hi", max_output_tokens=1).usage.input_tokens == len(expected)
    assert client.completions.create(model="tiny", prompt=[1, 2]).usage.prompt_tokens == 2
    assert client.completions.create(model="tiny", prompt="ab").usage.prompt_tokens == 3


def prompt_text(server, **body):
    _, _, tokenized = server.call("/tokenize", body, KEY)
    _, _, detokenized = server.call("/detokenize", tokenized, KEY)
    return detokenized["prompt"]


def test_system_messages_may_stand_anywhere(small):
    roles = ("system", "developer", "user", "system")
    messages = [{"role": role, "content": f"text{number}"} for number, role in enumerate(roles)]
    assert chat(small, messages=messages, max_tokens=1).finish_reason == "length"
    earlier_turns, _, _ = prompt_text(small, messages=messages[:3]).partition("<|im_start|>assistant")
    whole = prompt_text(small, messages=messages)
    assert all(message["content"] in whole for message in messages)
    assert whole.startswith(earlier_turns)


def test_a_salt_keeps_caches_apart(server):
    def num_cached_tokens(**body):
        _, _, reply = server.call("/v1/completions", {"prompt": [9] * 100, **body})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert num_cached_tokens() == 0
    assert num_cached_tokens() == 96
    assert num_cached_tokens(cache_salt="a") == 0
    assert num_cached_tokens(cache_salt="b") == 0
    assert num_cached_tokens(cache_salt="a") == 96
    assert server.call("/reset_prefix_cache", {})[0] == 200
    assert num_cached_tokens() == 0


# With these, the model reasons, answers and calls both tools.
ANTHROPIC_OPTIONS = {
    "model": "tiny",
    "max_tokens": 300,
    "tools": [{"name": name, "input_schema": SCHEMA} for name in ("find", "keep")],
    "extra_body": {"seed": writes(f"<think>Hm</think>Sure.{CALLS}")},
}


def test_anthropic_messages_are_the_same_streamed_and_share_a_cached_prefix(server):
    claude = claude_of(server)
    system = [{"type": "text", "text": "Be brief. " * 9, "cache_control": {"type": "ephemeral"}}]
    billed = [[{"type": "text", "text": f"x-anthropic-billing-header: {number}"}, *system] for number in range(2)]
    whole = claude.beta.messages.create(
        messages=HI, system=billed[0], betas=["any"], metadata={"user_id": "a"}, **ANTHROPIC_OPTIONS
    )
    with claude.messages.stream(messages=HI, system=billed[1], **ANTHROPIC_OPTIONS) as stream:
        kinds = [event.type for event in stream if event.type.startswith(("message", "content_block_st"))]
        streamed = stream.get_final_message()
    four_blocks = ["content_block_start", "content_block_stop"] * 4
    assert kinds == ["message_start", *four_blocks, "message_delta", "message_stop"]
    for message in (whole, streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Hm", "Sure.", "tool_use")
        assert [(call.name, call.input) for call in calls] == [("find", ARGUMENTS), ("keep", ARGUMENTS)]
    assert streamed.usage.cache_read_input_tokens == whole.usage.input_tokens - streamed.usage.input_tokens
    assert streamed.usage.cache_read_input_tokens > 90


def test_an_anthropic_history_is_as_long_as_the_same_chat(server):
    claude = claude_of(server)
    blocks = claude.messages.create(messages=HI, **ANTHROPIC_OPTIONS).content
    _, _, *calls = blocks
    ok = [{"type": "text", "text": "ok"}]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": ok} for call in calls]
    history = [*HI, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    tool_calls = [{"function": {"name": call.name, "arguments": json.dumps(call.input)}} for call in calls]
    same_chat = [
        *HI,
        {"role": "assistant", "content": "Sure.", "reasoning": "Hm", "tool_calls": tool_calls},
        {"role": "tool", "content": "ok"},
        {"role": "tool", "content": "ok"},
    ]
    _, _, tokenized = server.call("/tokenize", {"messages": same_chat})
    assert claude.messages.count_tokens(model="tiny", messages=history).input_tokens == tokenized["count"]


@pytest.mark.parametrize(
    ("options", "reason", "text"),
    [
        ({"max_tokens": 9, "stop_sequences": ["c"]}, "stop_sequence", "ab"),
        ({"max_tokens": 2}, "max_tokens", "ab"),
        ({"max_tokens": 9}, "end_turn", "abc"),
    ],
)
def test_anthropic_stop_reasons(server, options, reason, text):
    claude = claude_of(server)
    message = claude.messages.create(model="tiny", messages=HI, extra_body={"seed": writes("abc")}, **options)
    assert message.stop_reason == reason
    assert message.content[0].text == text


def test_anthropic_tool_choice_is_enforced(server):
    choice = {"type": "tool", "name": "keep"}
    message = claude_of(server).messages.create(messages=HI, tool_choice=choice, **ANTHROPIC_OPTIONS)
    assert [block.name for block in message.content if block.type == "tool_use"] == ["keep"]


def test_an_image_gets_an_error_in_anthropics_form(server):
    messages = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    with pytest.raises(anthropic.BadRequestError, match="image") as error:
        claude_of(server).messages.create(messages=messages, **ANTHROPIC_OPTIONS)
    assert error.value.body["type"] == "error"


def test_responses(server):
    client = client_of(server)
    functions = [{"type": "function", **tool["function"]} for tool in TOOLS]
    options = {
        "model": "tiny",
        "instructions": "Be brief.",
        "tools": [*functions, {"type": "web_search"}],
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
    if isinstance(body, dict):
        body = {"messages": HI, "stream": True} | body
    status, _, reply = server.call("/v1/chat/completions", body)
    assert status == 400
    assert words in reply["error"]["message"]
    assert reply["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("others", [{"prompt": "a"}, {"prompt": "a", "stream": True}, {"prompt": None}, {}])
@pytest.mark.parametrize("embeds", ["AAAA", ["AAAA"], ""])
def test_prompt_embeds_are_refused_by_name(server, embeds, others):
    status, _, reply = server.call("/v1/completions", {"prompt_embeds": embeds, **others})
    assert status == 400
    assert reply["error"]["param"] == "prompt_embeds"
    assert "prompt_embeds" in reply["error"]["message"]


def test_null_prompt_embeds_are_unset(server):
    status, _, _ = server.call("/v1/completions", {"prompt": "a", "max_tokens": 1, "prompt_embeds": None})
    assert status == 200


def test_nulls_and_unknown_fields_are_ignored(server):
    extra = {"stop": None, "n": None, "mystery": 1, "top_k": -1, "stream_options": {"continuous_usage_stats": True}}
    extra["chat_template_kwargs"] = {"chat_template": "{{ 1 / 0 }}", "messages": []}
    assert chat(server, "ab", extra_body=extra).message.content == "ab"


def test_keys_limits_and_small_routes(small):
    key = {"Authorization": "Bearer secret"}
    statuses_with_no_key = {"/v1/models": 401, "/tokenizer_info": 401, "/health": 200, "/metrics": 200, "/version": 200}
    for path, status in statuses_with_no_key.items():
        assert small.call(path)[0] == status, path
    assert small.call("/v1/models", headers={"Authorization": "Bearer é"})[0] == 401
    assert small.call("/v1/completions", {"prompt": "a" * 50_000}, key)[0] == 413
    assert small.call("/nowhere", headers=key)[2]["error"]["type"] == "not_found_error"
    assert small.call("/tokenizer_info", headers=key)[2]["eos_token"] == "<|im_end|>"
    assert [(card.id, card.max_model_len) for card in client_of(small).models.list()] == [("tiny", 1024)]
    with pytest.raises(openai.NotFoundError, match="served are tiny"):
        client_of(small).completions.create(model="other", prompt="a")


def test_metrics_count(server):
    before = server.metrics()
    client_of(server).completions.create(model="tiny", prompt=[1] * 5, max_tokens=9, logit_bias={"1": 100})
    change = {name: value - before[name] for name, value in server.metrics().items()}
    assert change["prompt_tokens_total"] == 5
    assert change["generation_tokens_total"] == 9
    assert change["request_success_total"] == 1
    assert change["spec_decode_num_accepted_tokens_total"] == 6
    assert change["inter_token_latency_seconds_count"] == 2
    assert change["time_to_first_token_seconds_count"] == 1
    assert change["e2e_request_latency_seconds_count"] == 1


@pytest.mark.parametrize(("timeout", "is_finished"), [(30, True), (0, False)])
def test_a_signal_lets_streams_finish_or_tells_them(model, timeout, is_finished):
    with serving(model, "--shutdown-timeout", timeout) as server, ThreadPoolExecutor() as pool:
        body = {"prompt": "a", "max_tokens": 60, "stream": True, **SLOW}
        running = pool.submit(server.call, "/v1/completions", body)
        server.wait_for(num_requests_running=1)
        server.process.send_signal(signal.SIGTERM)
        _, _, text = running.result()
        assert ('"finish_reason":"length"' in text) == is_finished
        assert ('"error"' not in text) == is_finished
        assert server.process.wait(30) == 0


def test_bench_serve(server, capsys):
    flags = ["--max-concurrency=3", "--random-input-len=5", "--random-output-len=9", "--json"]
    assert main(["bench", "serve", server.url, *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["requests"] == 6
    assert report["output_tokens_per_second"] * report["seconds"] == pytest.approx(54)
    assert main(["bench", "serve", "--base-url", f"{server.url}/v1", "--model", "other"]) == 1
    assert "404" in capsys.readouterr().err


def test_a_port_in_use_is_one_line(server, model, capsys):
    assert main(["serve", str(model), "--port", str(urlsplit(server.url).port)]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err
