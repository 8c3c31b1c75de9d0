"""Constrained replies from models that know nothing of the format."""

import json
import re

import jsonschema
import pytest
import tiny
from internals import engine_of
from servers import XML_TEMPLATE
from test_speculation import drafting, outputs, replies_of, script

from braid import LLM, BraidError, SamplingParams, StructuredOutputsParams

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "tags": {"type": "array", "items": {"enum": [1, None]}, "maxItems": 3},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
}


def constrained(**fields):
    return SamplingParams(n=3, seed=1, max_tokens=150, structured_outputs=StructuredOutputsParams(**fields))


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(
    ("fields", "check"),
    [
        ({"json": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
        ({"json": json.dumps(SCHEMA)}, lambda text: json.loads(text).keys() == {"name", "tags"}),
        ({"regex": r"[a-c]{3}/\d\.é"}, re.compile(r"[a-c]{3}/\d\.é").fullmatch),
        ({"choice": ["да", 'a "b"', "a"]}, {"да", 'a "b"', "a"}.__contains__),
        ({"grammar": 'start: "x" ITEM "y"\nITEM: /[0-9]{2}/'}, re.compile(r"x\d\dy").fullmatch),
        ({"grammar": 'root ::= "x" item "y"\nitem ::= [0-9] [0-9]'}, re.compile(r"x\d\dy").fullmatch),
    ],
)
def test_replies_fit(folder, backend, fields, check):
    for reply in LLM(folder, backend=backend).generate("Hi", constrained(**fields))[0].outputs:
        assert reply.finish_reason == "stop", reply.text
        assert check(reply.text), reply.text


def test_the_end_of_a_grammar_outranks_other_rules(llm):
    params = SamplingParams(ignore_eos=True, min_tokens=9, structured_outputs={"choice": ["ab"]})
    assert llm.generate("Hi", params)[0].outputs[0].text == "ab"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"json": {"type": "nonsense"}}, "nonsense"),
        ({"json": "{"}, "JSON schema"),
        ({"json": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, "nested more than 64"),
        ({"regex": "(a"}, "cannot be used"),
        ({"regex": "(" * 5000 + "a" + ")" * 5000}, "cannot be used"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "cannot be used"),
        ({"grammar": "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(20_000))}, "at most"),
        ({"choice": []}, "at least one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
    ],
)
def test_bad_constraints_are_refused(llm, fields, words):
    with pytest.raises(BraidError, match=words):
        llm.generate("Hi", constrained(**fields))


def test_drafts_that_cross_from_reasoning_into_the_answer(folder):
    reasoning = tiny.byte_tokenizer().encode("a {b\n</think>").ids
    params = SamplingParams(temperature=0, max_tokens=120, logprobs=0, structured_outputs={"json": SCHEMA})
    chat = [{"role": "user", "content": "Hi"}]
    results = []
    for count, is_right in ((0, None), (5, lambda _: True), (4, lambda position: position % 4 != 0)):
        llm = LLM(folder, chat_template=XML_TEMPLATE, **drafting(count, method="ngram"))
        engine = engine_of(llm)
        add = engine.add

        def steer(sequence, add=add):
            def draw(position, drafts, plain=sequence.draw):
                wanted = reasoning[position + 1 - sequence.num_prompt_tokens :][:1]
                return plain(position, drafts)._replace(biases=[(token, 1e4) for token in wanted])

            sequence.draw = draw
            add(sequence)

        engine.add = steer
        if count:
            script(llm, replies_of(results[0]), is_right)
        results.append(llm.chat(chat, params))
        assert outputs(results[-1]) == outputs(results[0])
        assert (tiny.metrics(llm)["spec_decode_num_accepted_tokens"] > 10) == bool(count)
    thought, answer = results[0][0].outputs[0].text.split("</think>")
    assert thought == "a {b\n"
    jsonschema.validate(json.loads(answer), SCHEMA)
