"""Builds a tokenizer from GGUF metadata alone."""

from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from braid.checkpoint import Config
from braid.errors import BraidError

# The values of tokenizer.ggml.token_type.
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_UNUSED = 5

_SPACE = "\u2581"  # as SentencePiece writes it

# The keys of the ids of the named tokens, by the names that chat templates use.
_NAMED_TOKEN_KEYS = {
    "bos_token": "tokenizer.ggml.bos_token_id",
    "eos_token": "tokenizer.ggml.eos_token_id",
    "pad_token": "tokenizer.ggml.padding_token_id",
    "unk_token": "tokenizer.ggml.unknown_token_id",
}


class _PreTokenizer(NamedTuple):
    """How text is cut into words before byte-level BPE. A file names its pre-tokenizer, and does not store it."""

    patterns: tuple[str, ...]  # each one cuts the pieces that those before it leave
    normalizes_to_nfc: bool = False
    ignores_merges: bool = False  # for a word that is itself a token
    adds_bos: bool = False  # when the file does not say


_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"  # leaves the last space of a run to the word that follows
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"  # a space or a mark of punctuation


def _word_pattern(letters: str, number: str) -> str:
    """Returns the pattern that cuts out English contractions, words, numbers, punctuation and whitespace."""
    contraction = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    word = rf"{_WORD_PREFIX}[{letters}]+"
    punctuation = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([contraction, word, number, punctuation, _WHITESPACE])


def _cased_word_pattern() -> str:
    """Returns the pattern that knows no contractions, and also ends a word where a capital follows a small letter."""
    # Letters that have no case, and combining marks, are in both classes.
    capital = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    small = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    word = rf"{_WORD_PREFIX}{capital}*{small}+"
    word_in_capitals = rf"{_WORD_PREFIX}{capital}+{small}*"
    punctuation = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return "|".join([word, word_in_capitals, r"\p{N}", punctuation, _WHITESPACE])


_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_THREE_DIGITS_PATTERN = _word_pattern(letters=r"\p{L}", number=r"\p{N}{1,3}")
_ONE_DIGIT_PATTERN = _word_pattern(letters=r"\p{L}", number=r"\p{N}")
_ONE_DIGIT_AND_MARKS_PATTERN = _word_pattern(letters=r"\p{L}\p{M}", number=r"\p{N}")

# The pre-tokenizers, by the values of tokenizer.ggml.pre that name them.
_PRE_TOKENIZER_GROUPS = {
    ("gpt-2", "phi-2", "olmo", "granite-docling"): _PreTokenizer((_GPT2_PATTERN,)),
    ("refact", "smollm", "starcoder"): _PreTokenizer((r"\p{N}", _GPT2_PATTERN)),
    ("llama-bpe", "llama3", "llama-v3"): _PreTokenizer((_THREE_DIGITS_PATTERN,), ignores_merges=True, adds_bos=True),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): _PreTokenizer((_THREE_DIGITS_PATTERN,)),
    ("glm4",): _PreTokenizer((_THREE_DIGITS_PATTERN,), ignores_merges=True),
    ("qwen2", "deepseek-r1-qwen"): _PreTokenizer((_ONE_DIGIT_PATTERN,), normalizes_to_nfc=True),
    ("qwen35",): _PreTokenizer((_ONE_DIGIT_AND_MARKS_PATTERN,), normalizes_to_nfc=True),
    ("tekken",): _PreTokenizer((_cased_word_pattern(),), ignores_merges=True, adds_bos=True),
}
_PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _PRE_TOKENIZER_GROUPS.items() for name in names}


def build_tokenizer(metadata: Config) -> tuple[Tokenizer, dict[str, str]]:
    """Returns the tokenizer that a GGUF file describes, and its named tokens, such as `bos_token`."""
    tokens = metadata.items("tokenizer.ggml.tokens", str)
    token_types = [_NORMAL] * len(tokens)
    if "tokenizer.ggml.token_type" in metadata:
        token_types = metadata.items("tokenizer.ggml.token_type", int, len(tokens))
    ids = {token: id for id, token in enumerate(tokens) if token_types[id] != _UNUSED}  # padding has no text
    named_tokens = _named_tokens(metadata, tokens)
    pre_tokenizer = _pre_tokenizer(metadata)
    try:
        if pre_tokenizer is None:
            tokenizer = _sentencepiece(metadata, ids, tokens, named_tokens.get("unk_token"))
        else:
            tokenizer = _byte_level(metadata, ids, pre_tokenizer)
    except Exception as error:  # the library raises nothing more specific
        raise BraidError(f"{metadata.source}: the vocabulary is damaged: {error}") from None
    tokenizer.add_tokens(_added_tokens(tokens, token_types))
    adds_bos = pre_tokenizer is None or pre_tokenizer.adds_bos
    tokenizer.post_processor = _post_processor(metadata, ids, named_tokens, adds_bos_by_default=adds_bos)
    return tokenizer, named_tokens


def _named_tokens(metadata: Config, tokens: list[str]) -> dict[str, str]:
    named_tokens = {}
    for name, key in _NAMED_TOKEN_KEYS.items():
        if key in metadata:
            named_tokens[name] = tokens[metadata.integer(key, low=0, high=len(tokens) - 1)]
    return named_tokens


def _pre_tokenizer(metadata: Config) -> _PreTokenizer | None:
    """Returns the pre-tokenizer of a byte-level vocabulary, or None for a SentencePiece one, which has none."""
    if metadata.choice("tokenizer.ggml.model", ("gpt2", "llama")) == "llama":
        return None
    return _PRE_TOKENIZERS[metadata.choice("tokenizer.ggml.pre", tuple(_PRE_TOKENIZERS))]


def _byte_level(metadata: Config, ids: dict[str, int], pre_tokenizer: _PreTokenizer) -> Tokenizer:
    """Builds a byte-level BPE tokenizer. The file stores each merge as its two halves with a space between them."""
    merges = []
    if "tokenizer.ggml.merges" in metadata:
        for merge in metadata.items("tokenizer.ggml.merges", str):
            left, _, right = merge.partition(" ")
            merges.append((left, right))
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre_tokenizer.ignores_merges))
    if pre_tokenizer.normalizes_to_nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), behavior="isolated") for pattern in pre_tokenizer.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(metadata: Config, ids: dict[str, int], tokens: list[str], unknown: str | None) -> Tokenizer:
    """Builds a BPE tokenizer that does what SentencePiece does, which is to join the neighbours that score best.

    Its merges are therefore all the ways to cut a token into two tokens, in the order of the whole token's score.
    """
    scores = metadata.items("tokenizer.ggml.scores", float, len(tokens))
    merges = []
    for token in sorted(ids, key=lambda token: -scores[ids[token]]):
        for cut in reversed(range(1, len(token))):
            if token[:cut] in ids and token[cut:] in ids:
                merges.append((token[:cut], token[cut:]))
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.flag("tokenizer.ggml.add_space_prefix", default=True):
        normalizing.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1, right=0))
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _added_tokens(tokens: list[str], token_types: list[int]) -> list[AddedToken]:
    """Returns the tokens that are found in the text whole, before anything else cuts it."""
    return [
        AddedToken(token, special=token_type != _USER_DEFINED, normalized=False)
        for token, token_type in zip(tokens, token_types, strict=True)
        if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]


def _post_processor(
    metadata: Config, ids: dict[str, int], named_tokens: dict[str, str], adds_bos_by_default: bool
) -> processors.TemplateProcessing:
    """Returns the step that puts BOS before an encoded text and EOS after it, where the file asks for them."""
    template = ["$A"]  # the text's own tokens
    special_tokens = []
    bos = named_tokens.get("bos_token")
    if metadata.flag("tokenizer.ggml.add_bos_token", default=adds_bos_by_default) and bos in ids:
        template.insert(0, "bos")
        special_tokens.append(("bos", ids[bos]))
    eos = named_tokens.get("eos_token")
    if metadata.flag("tokenizer.ggml.add_eos_token", default=False) and eos in ids:
        template.append("eos")
        special_tokens.append(("eos", ids[eos]))
    return processors.TemplateProcessing(template, special_tokens=special_tokens)
