"""Thinking budgets, and stop strings in a reply that reasons."""

import json
import shutil

import pytest
import tiny
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from braid import LLM, SamplingParams
from braid.text import Detokenizer
from braid.text.codec import Codec
from braid.text.thinking_budget import ThinkingBudget

TAGS = ["<think>", "</think>"]
OPENING = tiny.TEMPLATE + "<think>\n"  # the prompt opens the reasoning
LEAVING = tiny.TEMPLATE + "{# <think> #}"  # the model may
QUESTION = [{"role": "user", "content": "Why?"}]


def with_tags(special):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([tokenizers.AddedToken(tag, special=special) for tag in TAGS])
    return tokenizer


CODECS = {"bytes": Codec(tiny.byte_tokenizer()), "added": Codec(with_tags(False)), "control": Codec(with_tags(True))}


def ids(text, kind="bytes"):
    return CODECS[kind].encode(text, add_special_tokens=False)


LETTERS = ids("abcdefgh")


@pytest.fixture(scope="module")
def tagged(folder, tmp_path_factory):
    """A model whose tags are control tokens."""
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("tagged") / "model")
    with_tags(special=True).save(str(copy / "tokenizer.json"))
    with LLM(copy, max_model_len=256) as loaded:
        yield loaded


def replies(llm, template=OPENING, **options):
    params = SamplingParams(**{"seed": 1, "max_tokens": 40} | options)
    return llm.chat(QUESTION, params, chat_template=template)[0].outputs


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_the_closing_tag_follows_the_budget_in_each_choice(llm, tagged, budget):
    for model, kind in ((llm, "bytes"), (tagged, "control")):
        tag = ids("</think>", kind)
        options = {"n": 2, "allowed_token_ids": LETTERS, "bad_words": ["</think>"], "min_tokens": 30, "logprobs": 0}
        free = replies(model, **options)
        for choice, unbounded in zip(replies(model, thinking_token_budget=budget, **options), free, strict=True):
            assert choice.token_ids[: budget + len(tag)] == unbounded.token_ids[:budget] + tag
            assert set(choice.token_ids[budget + len(tag) :]) <= set(LETTERS)
            assert len(choice.token_ids) == 40
            assert choice.logprobs[budget][tag[0]].logprob < -1  # the model's own, though the token was certain


def test_reasoning_that_the_model_opens_is_counted_from_its_tag(tagged):
    opening, closing = ids("<think></think>", "control")
    options = {"logit_bias": {opening: 100}, "max_tokens": 7, "thinking_token_budget": 2}
    expected = [opening] * 3 + [closing] + [opening] * 3
    assert replies(tagged, LEAVING, **options)[0].token_ids == expected
    assert tagged.generate("Hi", SamplingParams(**options))[0].outputs[0].token_ids == expected


@pytest.mark.parametrize(
    ("prompt", "is_reasoning"),
    [
        ("<think>\n", True),
        ("<think>\nLet me think about this for a little while", True),
        ("<think>\nDone</think>", False),
        ("Use <think>.<|im_end|>Hi", False),
        ("Hi", False),
    ],
)
def test_a_plain_prompt_opens_reasoning_in_its_last_turn(llm, prompt, is_reasoning):
    params = SamplingParams(thinking_token_budget=2, allowed_token_ids=ids("a"), max_tokens=11)
    assert llm.generate(prompt, params)[0].outputs[0].text == ("aa</think>a" if is_reasoning else "a" * 11)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, LEAVING, OPENING + "\n</think>\n\n"])
def test_a_reply_without_reasoning_is_left_alone(llm, template):
    assert replies(llm, template, thinking_token_budget=0) == replies(llm, template)


def test_a_grammar_binds_after_the_forced_tag(llm):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    options = {"structured_outputs": {"json": schema | {"additionalProperties": False}}, "n": 3}
    for choice in replies(llm, thinking_token_budget=4, **options):
        assert choice.token_ids[4:12] == ids("</think>")
        assert json.loads(choice.text.partition("</think>")[2]) in ({"a": True}, {"a": False})
        assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("start", "reply", "expected"),
    [
        ("open", "\n<think>abc", "</think>"),
        ("open", "<think>a</th", "ink>"),
        ("open", "<think>ab", ""),
        ("open", "No <think>abc", ""),
        ("free", "So <think>abc", "</think>"),
        ("thinking", "</think>abc", ""),
    ],
)
def test_tags_of_several_tokens_are_followed_through_drafts(start, reply, expected):
    for num_known in range(len(reply) + 1):
        budget = ThinkingBudget(CODECS["bytes"], 3, start, vocab_size=tiny.VOCAB_SIZE)
        for token in ids(reply[:num_known]):
            budget.advance(token)
        drafts = ids(reply[num_known:])
        forced = []
        while (token := budget.forced(drafts + forced)) is not None:
            forced.append(token)
        assert forced == ids(expected)


def test_the_forced_tag_gets_no_space_from_a_sentencepiece_vocabulary():
    pieces = ["▁", "</", "think", *"<>/thnk", "<0x69>"]
    model = tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = tokenizers.normalizers.Prepend("▁")
    budget = ThinkingBudget(Codec(tokenizer), 0, "thinking", vocab_size=len(pieces))
    forced = []
    while (token := budget.forced(forced)) is not None:
        forced.append(token)
    assert [pieces[token] for token in forced] == ["</", "think", ">"]


@pytest.mark.parametrize("name", ["mimo", "qwen3-next:ngram"])
def test_speculation_changes_nothing_under_budgets_and_filters(headed, name):
    folder, config = headed(name)
    few = {"allowed_token_ids": ids("ab\n"), "bad_words": ["aab", "bb"], "max_tokens": 50, "n": 2}
    prompt = "ab</think>aba</think>a<think>"  # so that n-grams guess the tag, early and on time
    params = [
        SamplingParams(thinking_token_budget=budget, seed=budget, structured_outputs=grammar, **few)
        for budget in (0, 1, 2, 5, 20)
        for grammar in (None, {"regex": "[ab]{9}"})
    ]
    with LLM(folder, speculative_config={"num_speculative_tokens": 0}) as plain:
        expected = [result.outputs for result in plain.generate([prompt] * len(params), params)]
    with LLM(folder, speculative_config={"num_speculative_tokens": 3, **config}) as drafting:
        assert [result.outputs for result in drafting.generate([prompt] * len(params), params)] == expected
        assert tiny.metrics(drafting)["spec_decode_num_draft_tokens"] > 100


def stopped(kind, start, reply, stops, include_stop=False):
    """Returns a reply's text up to its stop string, and that string."""
    codec = CODECS[kind]
    skipped = set(codec.control_tokens.values())
    detokenizer = Detokenizer(codec, [], skipped=skipped, stops=stops, include_stop=include_stop, start=start)
    text = ""
    for token in ids(reply, kind):
        if not detokenizer.stopped_by:
            text += detokenizer.push(token)
    return text + detokenizer.flush(), detokenizer.stopped_by


@pytest.mark.parametrize("kind", CODECS)
@pytest.mark.parametrize(
    ("start", "reply", "stop", "expected"),
    [
        ("thinking", "Q: a</think>\n\nFour.Q: b", "Q:", "Q: a</think>\n\nFour."),
        ("thinking", "a\n</think>\n\nFour.\nMore", "\n", "a\n</think>\n\nFour."),
        ("thinking", "a</think>b>b", ">b", "a</think>b"),
        ("thinking", "a\n</think>b", "\n</think>", "a"),
        ("thinking", "a<|im_start|>b", "<|im_start|>", "a"),
        ("open", "\n<think>\n<</think>a<b", "<", "\n<think>\n<</think>a"),
        ("open", "\n<thing", "<", "\n"),
        ("open", "\n<th", "<", "\n"),
        ("answer", "a<|im_start|>b<|im_start|>user", "<|im_start|>user", "ab"),
        ("answer", "a\n<|im_start|>", "\n<|im_start|>", "a"),
    ],
)
def test_a_stop_string_ends_the_answer_unless_it_spells_a_tag(kind, start, reply, stop, expected):
    if kind == "control":
        expected = expected.replace("<think>", "").replace("</think>", "")
    assert stopped(kind, start, reply, [stop]) == (expected, stop)
    assert stopped(kind, start, reply, [stop], include_stop=True) == (expected + stop, stop)


@given(st.text("abc", max_size=12), st.text("abc", max_size=12), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_the_stop_string_that_is_completed_first_wins(reasoning, answer, stops):
    found = [(answer.find(stop) + len(stop), answer.find(stop), stop) for stop in stops if stop in answer]
    _, start, stop = min(found, default=(None, None, None))
    before = f"{reasoning}</think>"
    assert stopped("bytes", "thinking", before + answer, stops) == (before + answer[:start], stop)


def test_stop_strings_skip_the_reasoning_of_a_chat_but_not_of_a_plain_prompt(llm):
    options = {"logit_bias": {ids("Q")[0]: 100, ids("a")[0]: 50}, "structured_outputs": {"regex": "aQb"}, "stop": "Q"}
    (choice,) = replies(llm, thinking_token_budget=3, **options)
    assert (choice.text, choice.stop_reason) == ("QQQ</think>a", "Q")
    (choice,) = llm.generate("<think>", SamplingParams(thinking_token_budget=3, **options))[0].outputs
    assert (choice.text, choice.stop_reason) == ("", "Q")
