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
    """The tool calls that an answer may consist of."""

    tools: Tools
    dialect: Dialect
    is_required: bool = False  # if not, the answer may be the structured output instead, or else free text
    is_single: bool = False  # there is at most one call


class Grammar:
    """A Lark grammar whose rule `answer` matches the whole answer.

    Its private methods return Lark expressions, and add the rules that those refer to.
    """

    def __init__(
        self, outputs: StructuredOutputsParams | None, calls: ToolRule | None, control: Mapping[str, int]
    ) -> None:
        """Writes the rules. `control` has the ids of the control tokens, which text in a grammar does not match."""
        self._rules: list[str] = []
        self._subgrammars: list[dict[str, Any]] = []
        self._control_ids = control
        alternatives = []
        must_call = calls is not None and calls.is_required
        if outputs and not must_call:
            alternatives.append(self._structured_output(outputs))
        if calls:
            alternatives.append(self._calls(calls))
        self._rules.append(f"answer: {' | '.join(alternatives)}")

    def starting_with(self, start: str) -> str:
        """Returns the grammar in llguidance's JSON form, with this expression as its start rule."""
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        text = json.dumps({"grammars": [main, *self._subgrammars]})
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise BraidError(f"the schema or grammar has more than {MAX_GRAMMAR_CHARACTERS:,} characters")
        return text

    def marker(self, text: str) -> str:
        """Returns the expression for a marker: its control token if it has one, and otherwise its text."""
        if text in self._control_ids:
            return f"<[{self._control_ids[text]}]>"
        return json.dumps(text)

    def _add_rule(self, body: str, attributes: str = "") -> str:
        """Adds a rule, and returns its name."""
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _structured_output(self, outputs: StructuredOutputsParams) -> str:
        if outputs.choice is not None:
            return self._add_rule(" | ".join(map(_literal, outputs.choice)))
        if outputs.regex is None and outputs.grammar is None:
            schema = {"type": "object"} if outputs.json_object else outputs.json
            return self._add_rule(_json_expression(schema, "the schema"))
        self._subgrammars.append({**_users_grammar(outputs), "name": "own"})
        return "@own"

    def _calls(self, rule: ToolRule) -> str:
        """Returns the expression for one call or several, with their markers."""
        dialect = rule.dialect
        functions = [tool["function"] for tool in rule.tools]
        if dialect.call_form == "xml":
            bodies = [self._xml_call(function, dialect.padding) for function in functions]
        else:
            bodies = [self._json_call(function) for function in functions]
        body = self._add_rule(" | ".join(bodies))
        if dialect.call_form == "json_list":
            items = body if rule.is_single else f'{body} (", " {body})*'
            return f'{self.marker(CALL_LIST)} "[" {items} "]"'
        call = self._add_rule(f'{self.marker(CALL)} "\\n" {body} "\\n" {self.marker(CALL_END)}')
        return call if rule.is_single else f'{call} ("\\n"? {call})*'

    def _json_call(self, function: Mapping[str, Any]) -> str:
        """Returns the expression for {"name": ..., "arguments": {...}}."""
        parameters = function.get("parameters") or {"properties": {}}
        schema = {"type": "object", **parameters}
        if "properties" in schema:  # a model that may add any key seldom stops
            schema.setdefault("additionalProperties", False)
        head = f'{{"name": {_literal(function["name"])}, "arguments": '
        arguments = self._add_rule(_json_expression(schema, f"the tool {function['name']}", is_lenient=True))
        return f'{_literal(head)} {arguments} "}}"'

    def _xml_call(self, function: Mapping[str, Any], padding: str) -> str:
        """Returns the expression for <function=NAME>...</function>, with the parameters in the schema's order."""
        parameters = function.get("parameters") or {}
        name = f"the tool {function['name']}"
        _json_expression(parameters, name)  # refuses a schema that is not usable as a whole
        required = resolve(parameters, parameters).get("required")
        if not isinstance(required, list):
            required = []
        items = [_literal(f"<function={function['name']}>\n")]
        for key in properties_of(parameters):
            opening = _literal(f"<parameter={key}>{padding}")
            value = self._xml_value(parameters, key, ending=f"{padding}</parameter>\n", name=name)
            item = f"({opening} {value})"
            items.append(item if key in required else f"{item}?")
        items.append('"</function>"')
        return " ".join(items)

    def _xml_value(self, parameters: Mapping[str, Any], key: str, ending: str, name: str) -> str:
        """Returns the expression for a parameter's value and its ending. A string is bare, and all else is JSON."""
        schema = resolve(properties_of(parameters)[key], parameters)
        is_string = types_of(parameters, key) - {"null"} == {"string"}
        if not is_string:
            definitions = {word: parameters[word] for word in ("$defs", "definitions") if word in parameters}
            value = self._add_rule(_json_expression({**schema, **definitions}, name, is_lenient=True))
            return f"{value} {_literal(ending)}"
        choices = schema.get("enum")
        if "enum" not in schema and "const" in schema:
            choices = [schema["const"]]
        if isinstance(choices, list) and choices:
            alternatives = [_literal(f"{choice}{ending}") for choice in choices]
            return f"({' | '.join(alternatives)})"
        return self._add_rule(f"/(?s:.*)/ {_literal(ending)}", attributes="[lazy]")


def _literal(text: str) -> str:
    """Returns the expression that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False)


def _json_expression(schema: object, name: str, is_lenient: bool = False) -> str:
    """Returns the expression for JSON that fits a schema, which errors call `name`.

    A lenient expression ignores the schema's keywords that llguidance does not implement.
    """
    try:
        if isinstance(schema, str):
            schema = json.loads(schema)
        _check_depth(schema)
        if not isinstance(schema, Mapping):
            raise BraidError("it is not an object")
        options = _COMPACT | {"lenient": is_lenient}
        return "%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:  # a BraidError is a ValueError
        raise BraidError(f"{name} is not a usable JSON schema: {error}") from None


def _check_depth(schema: object) -> None:
    """Refuses a schema that is nested too deep. It goes level by level, so that it needs no recursion itself."""
    level = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        next_level: list[object] = []
        for value in level:
            if isinstance(value, Mapping):
                next_level += value.values()
            elif isinstance(value, list):
                next_level += value
        level = next_level
    if any(isinstance(value, Mapping | list) for value in level):
        raise BraidError(f"it is nested more than {MAX_SCHEMA_DEPTH} deep")


def _users_grammar(outputs: StructuredOutputsParams) -> dict[str, Any]:
    """Returns the regular expression, or the Lark or GBNF grammar, of a request in llguidance's form."""
    import llguidance

    text = outputs.regex or outputs.grammar or ""
    if len(text) > MAX_GRAMMAR_CHARACTERS or (outputs.grammar and text.count("\n") >= MAX_RULES):
        raise BraidError(f"a grammar has at most {MAX_GRAMMAR_CHARACTERS:,} characters in {MAX_RULES} lines")
    try:
        source = llguidance.grammar_from("grammar" if outputs.regex is None else "regex", text)
        if source.startswith("{"):
            return dict(json.loads(source)["grammars"][0])
        return {"lark_grammar": source}
    except Exception as error:  # the library's GBNF reader raises nothing more specific
        raise BraidError(f"the grammar is not valid: {error}") from None
