"""Writes what an answer must be as a Lark grammar for llguidance."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from braid.config.sampling_params import StructuredOutputsParams
from braid.errors import BraidError
from braid.text.dialect import CALL, CALL_END, CALL_LIST, Dialect, Tools
from braid.text.xml_values import properties_of, resolve, types_of

MAX_SCHEMA_DEPTH = 64  # of objects and arrays in its JSON
MAX_GRAMMAR_CHARACTERS = 2**19
MAX_RULES = 1024  # of a Lark or GBNF grammar, whose compiler recurses through them

# With free whitespace, a weak model can go on for ever without a word.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}


@dataclass(frozen=True)
class ToolRule:
    """The answer is calls to these tools, or may be instead of a structured output."""

    tools: Tools
    dialect: Dialect
    is_required: bool
    is_single: bool


def _json(schema: object, name: str, lenient: bool = False) -> str:
    try:
        level = [schema := json.loads(schema) if isinstance(schema, str) else schema]
        for _ in range(MAX_SCHEMA_DEPTH + 1):
            containers = [each for each in level if isinstance(each, Mapping | list)]
            level = [item for each in containers for item in (each.values() if isinstance(each, Mapping) else each)]
        if containers:
            raise BraidError(f"it is nested more than {MAX_SCHEMA_DEPTH} deep")
        if not isinstance(schema, Mapping):
            raise BraidError("it is not an object")
        return "%json " + json.dumps({**schema, "x-guidance": _COMPACT | {"lenient": lenient}}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise BraidError(f"{name} is not a usable JSON schema: {error}") from None


class Grammar:
    """Its rule `answer` is the whole answer."""

    def __init__(
        self, outputs: StructuredOutputsParams | None, calls: ToolRule | None, control: Mapping[str, int]
    ) -> None:
        """`control` has the ids of the control tokens, which text in a grammar does not match."""
        self._rules: list[str] = []
        self._others: list[dict[str, Any]] = []
        self._control = control
        choices = [self._outputs(outputs)] if outputs and not (calls and calls.is_required) else []
        choices += [self._calls(calls)] if calls else []
        self._rules.append(f"answer: {' | '.join(choices)}")

    def starting_with(self, start: str) -> str:
        """In llguidance's form."""
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        text = json.dumps({"grammars": [main, *self._others]})
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise BraidError(f"the schema or grammar has more than {MAX_GRAMMAR_CHARACTERS:,} characters")
        return text

    def marker(self, text: str) -> str:
        return f"<[{self._control[text]}]>" if text in self._control else json.dumps(text)

    def _rule(self, body: str, attributes: str = "") -> str:
        self._rules.append(f"rule{len(self._rules)}{attributes}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _outputs(self, outputs: StructuredOutputsParams) -> str:
        import llguidance

        if outputs.choice is not None:
            return self._rule(" | ".join(map(_text, outputs.choice)))
        if outputs.regex is None and outputs.grammar is None:
            return self._rule(_json({"type": "object"} if outputs.json_object else outputs.json, "the schema"))
        text = outputs.regex or outputs.grammar or ""
        if len(text) > MAX_GRAMMAR_CHARACTERS or (outputs.grammar and text.count("\n") >= MAX_RULES):
            raise BraidError(f"a grammar has at most {MAX_GRAMMAR_CHARACTERS:,} characters in {MAX_RULES} lines")
        try:
            source = llguidance.grammar_from("grammar" if outputs.regex is None else "regex", text)
            own = json.loads(source)["grammars"][0] if source.startswith("{") else {"lark_grammar": source}
        except Exception as error:  # the library's GBNF reader raises nothing more specific
            raise BraidError(f"the grammar is not valid: {error}") from None
        self._others.append({**own, "name": "own"})
        return "@own"

    def _calls(self, rule: ToolRule) -> str:
        form, functions = rule.dialect.call_form, [tool["function"] for tool in rule.tools]
        bodies = [
            self._xml_call(each, rule.dialect.padding) if form == "xml" else self._json_call(each) for each in functions
        ]
        call = self._rule(" | ".join(bodies))
        if form == "json_list":
            return f'{self.marker(CALL_LIST)} "[" {call}' + f' (", " {call})*' * (not rule.is_single) + ' "]"'
        call = self._rule(f'{self.marker(CALL)} "\\n" {call} "\\n" {self.marker(CALL_END)}')
        return call + f' ("\\n"? {call})*' * (not rule.is_single)

    def _json_call(self, function: Mapping[str, Any]) -> str:
        schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
        if "properties" in schema:  # a model that may add any key seldom stops
            schema.setdefault("additionalProperties", False)
        head = f'{{"name": {_text(function["name"])}, "arguments": '
        return f'{_text(head)} {self._rule(_json(schema, "the tool " + function["name"], True))} "}}"'

    def _xml_call(self, function: Mapping[str, Any], padding: str) -> str:
        parameters, name = function.get("parameters") or {}, f"the tool {function['name']}"
        _json(parameters, name)
        required = resolve(parameters, parameters).get("required")
        shared = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
        items, end = [_text(f"<function={function['name']}>\n")], f"{padding}</parameter>\n"
        for key, schema in properties_of(parameters).items():
            schema = resolve(schema, parameters)
            if types_of(parameters, key) - {"null"} != {"string"}:
                value = f"{self._rule(_json({**schema, **shared}, name, True))} {_text(end)}"
            elif (
                isinstance(words := schema.get("enum", [schema["const"]] if "const" in schema else None), list)
                and words
            ):
                value = f"({' | '.join(_text(f'{word}{end}') for word in words)})"
            else:
                value = self._rule(f"/(?s:.*)/ {_text(end)}", "[lazy]")
            item = f"({_text(f'<parameter={key}>{padding}')} {value})"
            items.append(item + "?" * (not isinstance(required, list) or key not in required))
        return " ".join([*items, '"</function>"'])


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
