"""Checks a request against the model before any of its work is queued."""

import dataclasses
import hashlib
import itertools
import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sized
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from braid.checkpoint import Config
from braid.config.sampling_params import ALL_THAT_FITS, SamplingParams
from braid.core import validation as check
from braid.engine import PromptEmbeds, Sequence
from braid.engine.sequence import MAX_PRIORITY
from braid.engine.token_filter import TokenFilter
from braid.errors import BraidError, ContextLengthError
from braid.frontend.embeds import read_embeds
from braid.frontend.logprobs import no_spelling
from braid.frontend.request import Request
from braid.text import Detokenizer, ModelText
from braid.text.chat import ChatOptions
from braid.text.codec import Codec
from braid.text.dialect import Dialect, Start
from braid.text.grammar import Grammar, ToolRule
from braid.text.thinking_budget import Phase, ThinkingBudget, is_in_reasoning

if TYPE_CHECKING:
    from braid.text.constraint import GrammarConstraint, Vocabulary

# Text, {"prompt": text}, {"prompt_token_ids": ids} or {"prompt_embeds": rows}. A dict may also have a "cache_salt".
Prompt = str | Mapping[str, Any]

_CONTENT_KEYS = {"prompt", "prompt_token_ids", "prompt_embeds"}  # a prompt's dict has at least one of these
_OPTIONAL_KEYS = {"cache_salt"}

_PUBLISHED_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_WHOLE_VOCABULARY = -1  # as a number of logprobs
_START_TOKENS = 16  # the end of a plain prompt that shows whether its reply starts inside reasoning

# A text is huge if it is longer than both of these allow.
_HUGE_TEXT_CHARACTERS = 2**18
_HUGE_CHARACTERS_PER_TOKEN = 8  # of the context
_CUT_TOKENS = 2  # that the beginning of a text may have in excess, for being cut inside a word
_UNSURE_TOKENS = 64  # at the beginning of a text's end, which may differ from those of the whole text


class _GivenPrompt(NamedTuple):
    """A prompt of any form, as it is before its token ids and its salt are checked."""

    text: str | None
    token_ids: Any
    cache_salt: Any
    start: Start | None = None  # of the reply, if a chat template has decided it
    embeds: PromptEmbeds | None = None
    has_token_ids: bool = True  # or else they are placeholders, one for each row of `embeds`


class ChatPrompt(NamedTuple):
    """A conversation that has been rendered and encoded."""

    text: str
    token_ids: list[int]
    cache_salt: str | None
    start: Start  # of the reply


class PromptReader:
    """Makes requests of prompts and conversations. Any thread may call it."""

    def __init__(
        self,
        text: ModelText | None,
        generation: Config,
        *,
        vocab_size: int,
        embeds_width: int | None,
        max_model_len: int,
        seed: int | None,
    ) -> None:
        """`embeds_width` is the model's hidden size, or None if prompts may not be given as embeddings."""
        self._embeds_width = embeds_width
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self._text = text
        self._generation = generation  # the checkpoint's settings for generation
        self._seeds = random.Random(seed)  # for requests that have none
        self._request_ids = itertools.count()
        self._eos_tokens = _eos_tokens(text, generation, vocab_size)

    @property
    def text(self) -> ModelText:
        """The model's tokenizer and templates. Raises `BraidError` if it has none."""
        if self._text is None:
            raise BraidError("this model has no tokenizer; pass tokenizer=, or give prompt_token_ids")
        return self._text

    def default_params(self) -> SamplingParams:
        """Returns the sampling parameters that the checkpoint recommends."""
        values = self._generation.values
        return SamplingParams(**{name: values[name] for name in _PUBLISHED_DEFAULTS if name in self._generation})

    def encode(self, text: str, add_special_tokens: bool = True, *, may_truncate: bool = False) -> list[int]:
        """Returns the token ids of a plain prompt.

        `may_truncate` says that `truncate_prompt_tokens` will cut them. A huge text then gives its last ids only, and
        is otherwise refused.
        """
        codec = self.text.codec
        check.text("the prompt", text)
        if not may_truncate:
            self._refuse_huge(text)
        elif end := self._end_of_huge(text, lambda part: codec.encode(part, add_special_tokens=add_special_tokens)):
            return end
        return codec.encode(text, add_special_tokens=add_special_tokens)

    def chat_prompt(
        self, messages: Any, options: Mapping[str, Any], *, model_reasons: bool = False, may_truncate: bool = False
    ) -> ChatPrompt:
        """Renders and encodes a conversation. The options are the fields of `ChatOptions`, and "cache_salt".

        `may_truncate` is as for `encode`.
        """
        renderer = self.text.renderer
        chat_options = dict(options)
        cache_salt = chat_options.pop("cache_salt", None)
        rendered = renderer.render(messages, ChatOptions(**chat_options), model_reasons=model_reasons)
        text = rendered.text
        end = None
        if may_truncate:
            end = self._end_of_huge(
                rendered.marked_text, lambda part: renderer.encode(rendered._replace(marked_text=part))
            )
        else:
            self._refuse_huge(text)
        return ChatPrompt(text, end or renderer.encode(rendered), cache_salt, rendered.start)

    def request(
        self,
        prompt: Prompt | ChatPrompt,
        params: SamplingParams | None,
        *,
        tool_rule: ToolRule | None = None,
        kept_markers: Iterable[str] = (),
        priority: int = 0,
        is_prefill_only: bool = False,
    ) -> Request:
        """Checks a prompt and its parameters, and returns the request that an engine can run.

        The control tokens among `kept_markers` stay in the reply's text, for a parser to find. A caller's
        `priority` must have passed `check_priority`. A request that `is_prefill_only` generates nothing.
        """
        params = self._own_params(params)
        num_kept = self._num_kept(params)
        given = self._read(prompt, num_kept)
        token_ids, is_truncated = self._checked_prompt_tokens(given.token_ids, num_kept)
        _check_embeds(given, len(token_ids), params)
        self._check_against_vocabulary(params)
        start = self._start(given, token_ids, params)
        constraint = None
        if params.structured_outputs or tool_rule:
            constraint = self._constraint(params, tool_rule, start, token_ids)
        budget = self._budget(params, start, is_constrained=constraint is not None)
        token_filter = self._token_filter(params)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        cache_salt = _hashed_salt(given.cache_salt)
        request_id = str(next(self._request_ids))
        sequences = [
            Sequence(
                token_ids,
                params,
                index=index,
                seed=seed,
                max_length=self.max_model_len,
                eos_tokens=self._eos_tokens,
                constraint=constraint.copy() if constraint else None,
                budget=budget.copy() if budget else None,
                token_filter=token_filter,
                cache_salt=cache_salt,
                prompt_embeds=given.embeds,
                has_prompt_ids=given.has_token_ids,
                request_id=request_id,
                priority=priority,
                is_prefill_only=is_prefill_only,
            )
            for index in range(params.n)
        ]
        text = given.text
        if is_truncated and text is not None and given.embeds is None and self._text is not None:
            text = self._text.codec.decode(token_ids)
        codec = self._codec_for_reply(params)
        if codec is None:
            return Request(request_id, text, sequences, detokenizer=None, spell=no_spelling)
        detokenizer = Detokenizer(
            codec,
            token_ids,
            skipped=_control_tokens_except(codec, kept_markers) if params.skip_special_tokens else set(),
            stops=params.stop or (),
            include_stop=params.include_stop_str_in_output,
            start=given.start or "answer",  # the reply to a plain prompt is all text
        )
        return Request(request_id, text, sequences, detokenizer=detokenizer, spell=codec.decode_token)

    def check_tokens(self, name: str, tokens: Iterable[Any]) -> list[int]:
        """Returns the tokens as a list of ids in the vocabulary. `name` is what an error calls one of them."""
        if not isinstance(tokens, Iterable):
            raise BraidError(f"token ids must be a list, not {type(tokens).__name__}")
        vocab_size = self.vocab_size
        checked = []
        for token in tokens:
            if type(token) is int and 0 <= token < vocab_size:  # the usual case, without the cost of a call
                checked.append(token)
            else:
                checked.append(check.integer(name, token, 0, vocab_size - 1))
        return checked

    def _own_params(self, params: SamplingParams | None) -> SamplingParams:
        """Returns a checked copy of the parameters: the caller may have changed their fields, and may do so again."""
        if params is None:
            return self.default_params()
        if not isinstance(params, SamplingParams):
            raise BraidError(f"sampling_params must be a SamplingParams, not {type(params).__name__}")
        return dataclasses.replace(params)

    def _num_kept(self, params: SamplingParams) -> int | None:
        """Returns how many of a prompt's last tokens are kept, or None if the prompt is not to be cut."""
        if params.truncate_prompt_tokens != ALL_THAT_FITS:
            return params.truncate_prompt_tokens
        if params.max_tokens is not None and params.max_tokens < self.max_model_len:
            return self.max_model_len - params.max_tokens
        return self.max_model_len - 1

    def _read(self, prompt: Prompt | ChatPrompt, num_kept: int | None) -> _GivenPrompt:
        """Takes a prompt of any form apart, and encodes its text unless it brings token ids."""
        if isinstance(prompt, ChatPrompt):
            return _GivenPrompt(prompt.text, prompt.token_ids, prompt.cache_salt, prompt.start)
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not _is_prompt_dict(fields):
            raise BraidError(
                'a prompt must be a string, {"prompt": text}, {"prompt_token_ids": [...]} or {"prompt_embeds": array}'
            )
        if "prompt_embeds" in fields:
            return self._read_embedded(fields, num_kept)
        if "prompt_token_ids" in fields:
            token_ids = fields["prompt_token_ids"]
        else:
            token_ids = self.encode(fields["prompt"], may_truncate=num_kept is not None)
        return _GivenPrompt(fields.get("prompt"), token_ids, fields.get("cache_salt"))

    def _read_embedded(self, fields: Mapping[str, Any], num_kept: int | None) -> _GivenPrompt:
        """Reads a prompt that is given as embeddings. Its text, if it has one, is only repeated in the result."""
        if self._embeds_width is None:
            raise BraidError("prompt_embeds are refused, since enable_prompt_embeds is off")
        embeds, num_rows = read_embeds(
            fields["prompt_embeds"], hidden_size=self._embeds_width, max_model_len=self.max_model_len, num_kept=num_kept
        )
        token_ids = fields.get("prompt_token_ids", [0] * num_rows)
        if isinstance(token_ids, Sized) and len(token_ids) != num_rows:
            raise BraidError(f"prompt_embeds has {num_rows} rows, but prompt_token_ids has {len(token_ids)} ids")
        return _GivenPrompt(
            text=fields.get("prompt"),
            token_ids=token_ids,
            cache_salt=fields.get("cache_salt"),
            embeds=embeds,
            has_token_ids="prompt_token_ids" in fields,
        )

    def _checked_prompt_tokens(self, given: Any, num_kept: int | None) -> tuple[list[int], bool]:
        """Returns a prompt's last `num_kept` token ids as a list, and whether it had more.

        Every prompt's length is checked here, before its tokens are.
        """
        if isinstance(given, Iterable) and not isinstance(given, Sized):
            given = list(itertools.islice(given, self.max_model_len))  # an iterator may never end
            if len(given) == self.max_model_len:
                raise ContextLengthError(str(len(given)), self.max_model_len)
        elif hasattr(given, "tolist"):
            given = given.tolist()
        is_truncated = False
        if num_kept is not None and isinstance(given, Collection) and len(given) > num_kept:
            given = list(itertools.islice(given, len(given) - num_kept, None))
            is_truncated = True
        if isinstance(given, Sized) and len(given) >= self.max_model_len:
            raise ContextLengthError(str(len(given)), self.max_model_len)
        token_ids = self.check_tokens("a prompt token id", given)
        if not token_ids:
            raise BraidError("the prompt is empty")
        return token_ids, is_truncated

    @property
    def _huge_characters(self) -> int:
        return max(_HUGE_TEXT_CHARACTERS, _HUGE_CHARACTERS_PER_TOKEN * self.max_model_len)

    def _end_of_huge(self, text: str, encode: Callable[[str], list[int]]) -> list[int] | None:
        """Returns the last token ids of a huge text, if its end alone fills the context."""
        if len(text) <= self._huge_characters:
            return None
        end = encode(text[-self._huge_characters :])[_UNSURE_TOKENS:]
        return end if len(end) > self.max_model_len else None

    def _refuse_huge(self, text: str) -> None:
        """Refuses a huge text whose beginning alone fills the context. Encoding all of it would take seconds."""
        num_characters = self._huge_characters
        if len(text) <= num_characters:
            return
        beginning = self.text.codec.encode(text[:num_characters], add_special_tokens=True)
        num_tokens = len(beginning) - _CUT_TOKENS
        if num_tokens >= self.max_model_len:
            raise ContextLengthError(f"more than {num_tokens}", self.max_model_len)

    def _check_against_vocabulary(self, params: SamplingParams) -> None:
        """Makes the checks that `SamplingParams` cannot, since it does not know the model."""
        self.check_tokens("a logit_bias token id", params.logit_bias or ())
        self.check_tokens("a stop token id", params.stop_token_ids or ())
        self.check_tokens("an id in allowed_token_ids", params.allowed_token_ids or ())
        check.integer("logprobs", params.logprobs or 0, _WHOLE_VOCABULARY, self.vocab_size)
        check.integer("prompt_logprobs", params.prompt_logprobs or 0, _WHOLE_VOCABULARY, self.vocab_size)

    def _codec_for_reply(self, params: SamplingParams) -> Codec | None:
        """Returns what decodes the reply, or None if it is to have no text. Stop strings cannot do without text."""
        if params.stop or (params.detokenize and self._text is not None):
            return self.text.codec
        return None

    def _start(self, given: _GivenPrompt, token_ids: list[int], params: SamplingParams) -> Start | None:
        """Returns where the reply starts, if a template has said so, or if a budget must count a plain prompt's."""
        if given.start is not None or params.thinking_token_budget is None or not given.has_token_ids:
            return given.start
        return "thinking" if is_in_reasoning(self.text.codec, token_ids) else None

    def _budget(self, params: SamplingParams, start: Start | None, *, is_constrained: bool) -> ThinkingBudget | None:
        if params.thinking_token_budget is None or start == "answer":
            return None
        if start is None and is_constrained:  # a grammar binds from the first token on
            return None
        phase: Phase = start or "free"
        return ThinkingBudget(self.text.codec, params.thinking_token_budget, phase, vocab_size=self.vocab_size)

    def _token_filter(self, params: SamplingParams) -> TokenFilter | None:
        if params.allowed_token_ids is None and not params.bad_words:
            return None
        bad_words = set()
        for word in params.bad_words or ():
            bad_words |= _spellings_of(word, self.text.codec)
        known = [tokens for tokens in bad_words if max(tokens) < self.vocab_size]  # the model cannot write the others
        return TokenFilter(self.vocab_size, params.allowed_token_ids, known)

    def _constraint(
        self, params: SamplingParams, tool_rule: ToolRule | None, start: Start | None, token_ids: list[int]
    ) -> "GrammarConstraint":
        from braid.text.constraint import GrammarConstraint  # few requests need llguidance

        codec = self.text.codec
        grammar = Grammar(params.structured_outputs, tool_rule, codec.control_tokens)
        if start is None:  # a plain prompt, which no template has seen
            start = Dialect().start_after(codec.decode(token_ids[-_START_TOKENS:]))
        return GrammarConstraint(self._grammar_vocabulary, grammar, start)

    @cached_property
    def _grammar_vocabulary(self) -> "Vocabulary":
        from braid.text.constraint import Vocabulary

        return Vocabulary(self.text.codec, self.vocab_size, self._eos_tokens)


def check_priority(priority: object) -> int:
    """Checks a priority that a caller has given."""
    return check.integer("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)


def truncates(params: object) -> bool:
    """Returns whether a caller's sampling parameters, which have not been checked yet, cut a long prompt."""
    return isinstance(params, SamplingParams) and params.truncate_prompt_tokens is not None


def _spellings_of(word: str, codec: Codec) -> set[tuple[int, ...]]:
    """Returns a bad word's tokens as it is given, at the beginning of a text, and after a space."""
    stripped = word.lstrip()
    texts = {word, stripped, f" {stripped}"} if stripped else {word}
    spellings = {tuple(codec.encode(text, add_special_tokens=False)) for text in texts}
    token = codec.id_of(word)  # which a tokenizer that puts a space before each text does not give
    if token is not None and codec.bytes_of(token) == word.encode():
        spellings.add((token,))
    return spellings - {()}


def _is_prompt_dict(fields: object) -> bool:
    if not isinstance(fields, Mapping):
        return False
    keys = set(fields.keys())
    has_content = not keys.isdisjoint(_CONTENT_KEYS)
    return has_content and keys.issubset(_CONTENT_KEYS | _OPTIONAL_KEYS)


def _check_embeds(given: _GivenPrompt, num_tokens: int, params: SamplingParams) -> None:
    """Checks that a prompt's embeddings, if it has any, fit its token ids and its parameters."""
    if given.embeds is not None and len(given.embeds.rows) != num_tokens:
        raise BraidError(f"prompt_embeds has {len(given.embeds.rows)} rows, but prompt_token_ids has {num_tokens} ids")
    if params.prompt_logprobs is not None and not given.has_token_ids:
        raise BraidError("prompt_logprobs needs prompt_token_ids beside prompt_embeds, to know which tokens to score")


def _hashed_salt(salt: Any) -> str:
    """Returns the salt in a form of fixed length, or "" for none."""
    if salt is None:
        return ""
    return hashlib.sha256(check.text("cache_salt", salt).encode()).hexdigest()


def _control_tokens_except(codec: Codec, spellings: Iterable[str]) -> set[int]:
    kept = set(spellings)
    return {token for spelling, token in codec.control_tokens.items() if spelling not in kept}


def _eos_tokens(text: ModelText | None, generation: Config, vocab_size: int) -> frozenset[int]:
    """Returns the tokens that end a turn: those that the checkpoint names, and the well-known ones that it has."""
    listed = generation.values.get("eos_token_id")
    candidates = list(listed) if isinstance(listed, list) else [listed]
    if text is not None:
        candidates.append(text.tokenizer.eos_token_id)
        candidates += text.turn_ends
    return frozenset(token for token in candidates if isinstance(token, int) and 0 <= token < vocab_size)
