"""Writes what an answer, or a call in it, must be as a Lark grammar for llguidance."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from braid.config.sampling_params import StructuredOutputsParams
from braid.errors import BraidError
from braid.text.dialect import CALL, CALL_END, FUNCTION, PYTHON_TAG, Dialect, Tools, strict_names
from braid.text.enforceable import enforceable, standalone, text_expressions
from braid.text.schemas import COMBINATORS, Schema, Unfolder, own_types, properties_of, required_of, values_of

MAX_GRAMMAR_CHARACTERS = 2**19
MAX_RULES = 1024  # of a Lark or GBNF grammar, whose compiler recurses through them

# Otherwise llguidance spells out all the text that a grammar leaves no choice in, however long, and forces the tokens
# that the tokenizer gives it. A SentencePiece tokenizer puts a space before those.
_OPTIONS = '%llguidance {"no_forcing": true}'

# With free whitespace, a weak model can go on for ever without a word.
_COMMA = "/, ?/"
_COLON = "/: ?/"
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}
_BLANKS = r"/[ \n]{1,2}/?"
_ANY_TEXT = "/(?s:.*)/"
_ANY_BYTES = r"~/[^\s\S]/"  # llguidance sees at once that its opposite is empty. For any text, it searches.

# Arguments that come before the name are followed for all tools at once, which is slow with more than these.
_MAX_TOOLS_NAMED_LAST = 64


@dataclass(frozen=True)
class ToolRule:
    """The tool calls that an answer may have.

    Unless a call is required, the answer may be the structured output instead. If there is none, it is free text, in
    which a call must name one of the tools, and fit its schema if the tool is strict.
    """

    tools: Tools
    dialect: Dialect
    is_required: bool = False
    is_single: bool = False  # there is at most one call

    def call_opening(self) -> str:
        """Returns the regular expression for the text that opens a call in free text. See `Grammar.opened_call`."""
        dialect = self.dialect
        markers = "|".join(map(re.escape, dialect.call_markers))
        strict = strict_names(self.tools)
        if dialect.call_form == "xml":
            marked = rf"(?:{markers})\s*{FUNCTION}"
            unmarked = f"{FUNCTION}(?:{'|'.join(map(re.escape, sorted(strict)))})>"
        else:
            marked = rf"(?:{markers})\s*[{{\[]"
            unmarked = dialect.json_head(strict)
        return f"{marked}|{unmarked}" if strict else marked


class Grammar:
    """A Lark grammar in the making. Its methods return Lark expressions, and add the rules that those refer to."""

    def __init__(self, control: Mapping[str, int]) -> None:
        """`control` has the ids of the control tokens, which text in a grammar does not match."""
        self._names: dict[tuple[str, str], str] = {}  # of the rules and terminals, by their attributes and body
        self._num_characters = 0
        self._subgrammars: list[dict[str, Any]] = []
        self._control_ids = control
        self._unfolder = Unfolder()

    def starting_with(self, start: str) -> str:
        """Returns the grammar in llguidance's JSON form, with this expression as its start rule."""
        rules = [f"{name}{attributes}: {body}" for (attributes, body), name in self._names.items()]
        main = {"lark_grammar": "\n".join([_OPTIONS, f"start: {start}", *rules])}
        text = json.dumps({"grammars": [main, *self._subgrammars]})
        _check_size(len(text))
        return text

    def marker(self, text: str) -> str:
        """Returns the expression for a marker: its control token if it has one, and otherwise its text."""
        if text in self._control_ids:
            return f"<[{self._control_ids[text]}]>"
        return _literal(text)

    def answer(self, outputs: StructuredOutputsParams | None, calls: ToolRule | None) -> str:
        """Returns the expression for a whole answer that is calls or a structured output."""
        if calls is None:
            assert outputs is not None
            return self._structured_output(outputs)
        if calls.is_required or outputs is None:
            return self._add_rule(f"{_BLANKS} {self._calls(calls)}")
        either = self._add_rule(f"{self._structured_output(outputs)} | {self._calls(calls)}")
        # A blank must not decide between the two, so it may come first only where it leaves the output valid.
        is_json = outputs.json is not None or outputs.json_object
        return self._add_rule(f"{_BLANKS} {either}") if is_json else either

    def opened_call(self, rule: ToolRule) -> str:
        """Returns the expression for a call in free text, and for all that follows it.

        It begins with a match of `ToolRule.call_opening`, as plain text and without its blanks.
        """
        dialect = rule.dialect
        markers = " | ".join(map(_literal, dialect.call_markers))
        body = self._call_body(rule, is_opened=True)
        if dialect.call_form == "xml":
            return f"({markers})? {body} {_ANY_TEXT}"
        listed = f'"[" {_BLANKS} {body} ({_COMMA} {_BLANKS} {body})* {_BLANKS} "]"'
        return f"({markers})? ({body} | {listed}) {_ANY_TEXT}"

    def _add_rule(self, body: str, attributes: str = "", kind: str = "rule") -> str:
        """Adds a rule unless it is there already, and returns its name. A `kind` in capitals makes it a terminal."""
        if (attributes, body) not in self._names:
            self._num_characters += len(body)
            _check_size(self._num_characters)
            self._names[attributes, body] = f"{kind}{len(self._names)}"
        return self._names[attributes, body]

    def _json(self, schema: Schema, is_lenient: bool) -> str:
        """Returns the expression for JSON that fits a schema. A lenient one ignores keywords that llguidance lacks."""
        options = _COMPACT | {"lenient": is_lenient}
        return self._add_rule("%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False))

    def _structured_output(self, outputs: StructuredOutputsParams) -> str:
        if outputs.choice is not None:
            return self._add_rule(" | ".join(map(_literal, outputs.choice)), kind="TEXT")  # cheaper than a rule
        if outputs.regex is None and outputs.grammar is None:
            with _reading_schema("the schema"):
                schema = enforceable({"type": "object"} if outputs.json_object else outputs.json)
                return self._json(schema, is_lenient=False)
        self._subgrammars.append({**_users_grammar(outputs), "name": "own"})
        return "@own"

    def _calls(self, rule: ToolRule) -> str:
        """Returns the expression for one call or several, with their markers."""
        dialect = rule.dialect
        body = self._call_body(rule, is_opened=False)
        if dialect.call_form == "bare_json":  # its models make one call in a turn
            return f"{self.marker(PYTHON_TAG)}? {body}" if PYTHON_TAG in self._control_ids else body
        if dialect.call_form == "json_list":
            markers = " | ".join(map(self.marker, dialect.call_markers))
            items = body if rule.is_single else f"{body} ({_COMMA} {body})*"
            return f'({markers}) {_BLANKS} "[" {items} "]"'
        call = self._add_rule(f'{self.marker(CALL)} "\\n"? {body} "\\n"? {self.marker(CALL_END)}')
        return call if rule.is_single else f'{call} ("\\n"? {call})*'

    def _call_body(self, rule: ToolRule, is_opened: bool) -> str:
        """Returns the expression for a call without markers. In an opened call, only a strict tool's schema binds."""
        dialect = rule.dialect
        may_be_named_last = dialect.call_form == "json_list" and len(rule.tools) <= _MAX_TOOLS_NAMED_LAST
        bodies = []
        for tool in rule.tools:
            function = tool["function"]
            name = function["name"]
            with _reading_schema(f"the tool {name}"):
                schema = None
                if function.get("strict") or not is_opened:
                    schema = enforceable(function.get("parameters") or {"properties": {}})
                if dialect.call_form == "xml":
                    bodies.append(self._xml_call(name, schema, dialect.padding))
                else:
                    bodies.append(self._json_call(name, schema, dialect, may_be_named_last))
        body = self._add_rule(" | ".join(bodies))
        if dialect.call_form == "xml":
            return body
        kind = _member("type", _literal('"function"'))
        typed = f"({kind} {_COMMA})?" if is_opened or dialect.call_form == "bare_json" else ""
        return self._add_rule(f'"{{" {typed} {body} "}}"')

    def _json_call(self, name: str, schema: Schema | None, dialect: Dialect, may_be_named_last: bool) -> str:
        """Returns the expression for the members of a call's object.

        Its terminals are those of any JSON, since the lexer cannot go back where a structured output begins alike.
        """
        arguments = self._json({"type": "object"} if schema is None else self._closed(schema), is_lenient=True)
        named = _member("name", _literal(_literal(name)))
        given = " | ".join(_member(key, arguments) for key in sorted({"arguments", dialect.arguments_key}))
        if may_be_named_last:
            return f"{named} {_COMMA} ({given}) | ({given}) {_COMMA} {named}"
        return f"{named} {_COMMA} ({given})"

    def _closed(self, schema: Schema) -> Schema:
        """Returns the schema of a call's arguments without keys that it does not name. With them, few models stop."""

        def close(part: Schema) -> Schema:
            closed = {"type": "object", **part}
            if "properties" in part and properties_of(part).keys() >= set(required_of(part)):
                closed.setdefault("additionalProperties", False)
            return closed

        if not any(keyword in schema for keyword in COMBINATORS):
            return close(schema)
        return standalone({"anyOf": [close(part) for part in self._unfolder.alternatives(schema, schema)]}, schema)

    def _xml_call(self, name: str, schema: Schema | None, padding: str) -> str:
        """Returns the expression for <function=NAME>...</function>, or without a schema for its first tag alone."""
        if schema is None:
            return _literal(f"{FUNCTION}{name}>")
        lists = []
        for part in self._unfolder.alternatives(schema, schema):
            required = required_of(part)
            declared = dict(properties_of(part))
            declared.update({key: True for key in required if key not in declared})
            items = []
            for key, declaration in declared.items():
                if value := self._xml_value(declaration, schema, padding):
                    item = f"({_literal(f'<parameter={key}>{padding}')} {value})"
                    items.append(item if key in required else f"{item}?")
            lists.append(self._add_rule(" ".join([*items, '"</function>"'])))
        if not lists:
            raise BraidError("no arguments fit it")
        return f'{_literal(f"{FUNCTION}{name}>")} "\\n" ({" | ".join(lists)})'

    def _xml_value(self, declaration: object, root: Schema, padding: str) -> str:
        """Returns the expression for a parameter's value and its ending, or "" if no value fits.

        A string is bare, and all else is JSON, or a word as Python prints it.
        """
        texts = []  # terminals
        others = []  # schemas
        for part in self._unfolder.alternatives(declaration, root):
            types = own_types(part)
            if values := values_of(part):
                texts += [_literal(value) for value in values if isinstance(value, str)]
                others += [{"const": value} for value in values if not isinstance(value, str)]
                continue
            if not types or "string" in types:
                texts.append(self._xml_text(part, padding))
            if types - {"string"}:
                others.append({**part, "type": sorted(types - {"string"})})
            if "boolean" in types:
                texts += ['"True"', '"False"']
            if "null" in types:
                texts.append('"None"')
        ending = _literal(f"{padding}</parameter>\n")
        alternatives = []
        if texts:
            text = self._add_rule(f"({' | '.join(texts)})", kind="TEXT")
            alternatives.append(self._add_rule(f"{text} {ending}", attributes="[lazy]"))
        if others:
            alternatives.append(f"{self._json(standalone({'anyOf': others}, root), is_lenient=True)} {ending}")
        return f"({' | '.join(alternatives)})" if alternatives else ""

    def _xml_text(self, schema: Schema, padding: str) -> str:
        """Returns the terminal for a bare string that fits a schema, and in which the parser sees no end."""
        import llguidance

        endings = rf"</(?:parameter|function)>\s*<[/tfp]|{CALL_END}\s*{CALL}|{padding}[ \t]*<parameter="
        expressions = [*text_expressions(schema), f"(?s:.*)(?:{endings})"]
        *wanted, unwanted = (f"/{llguidance.regex_to_lark(expression, 'dw')}/" for expression in expressions)
        return self._add_rule(" & ".join([*wanted, f"~({unwanted} {_ANY_BYTES})"]), kind="TEXT")


def _literal(text: str) -> str:
    """Returns the expression that matches exactly this text. It is also the text as JSON."""
    return json.dumps(text, ensure_ascii=False)


def _member(key: str, value: str) -> str:
    """Returns the expression for a member of a JSON object, given that for its value."""
    return f"{_literal(_literal(key))} {_COLON} {value}"


def _check_size(num_characters: int) -> None:
    if num_characters > MAX_GRAMMAR_CHARACTERS:
        raise BraidError(f"the schema or grammar has more than {MAX_GRAMMAR_CHARACTERS:,} characters")


@contextmanager
def _reading_schema(name: str) -> Iterator[None]:
    """Reports what a malformed schema raises as an error of the request, which calls the schema `name`."""
    try:
        yield
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:  # a BraidError is a ValueError
        raise BraidError(f"{name} is not a usable JSON schema: {error}") from None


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
