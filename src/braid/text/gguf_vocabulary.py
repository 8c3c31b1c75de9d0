"""Builds a tokenizer from GGUF metadata alone."""

from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from braid.checkpoint import Config
from braid.errors import BraidError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "\u2581"


class _Splitting(NamedTuple):
    """How text is cut before byte-level BPE. A file names this, and does not store it."""

    patterns: tuple[str, ...]
    composes: bool = False  # normalizes to NFC
    whole_words: bool = False  # a piece that is itself a token skips the merges
    adds_bos: bool = False  # when the file does not say


def _words(letter: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|{digits}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _words(r"\p{L}", r"\p{N}{1,3}")
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 olmo granite-docling": _Splitting((_GPT2,)),
        "refact smollm starcoder": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": _Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": _Splitting((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": _Splitting((_words(r"\p{L}", r"\p{N}"),), composes=True),
        "qwen35": _Splitting((_words(r"\p{L}\p{M}", r"\p{N}"),), composes=True),
    }.items()
    for name in names.split()
}


def _byte_level(metadata: Config, ids: dict[str, int], splitting: _Splitting) -> Tokenizer:
    merges = metadata.with_defaults(**{"tokenizer.ggml.merges": []}).items("tokenizer.ggml.merges", str)
    tokenizer = Tokenizer(
        models.BPE(ids, [merge.partition(" ")[::2] for merge in merges], ignore_merges=splitting.whole_words)
    )
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(metadata: Config, ids: dict[str, int], tokens: list[str], unknown: str | None) -> Tokenizer:
    """SentencePiece joins the neighbours whose union scores best. As merges, that is every cut of every token."""
    scores = metadata.items("tokenizer.ggml.scores", float, len(tokens))
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefixed = metadata.flag("tokenizer.ggml.add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * prefixed + [normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefixed)
    return tokenizer


def build_tokenizer(metadata: Config) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer and its named tokens."""
    tokens = metadata.items("tokenizer.ggml.tokens", str)
    key = "tokenizer.ggml.token_type"
    kinds = metadata.items(key, int, len(tokens)) if key in metadata else [_NORMAL] * len(tokens)
    ids = {token: id for id, token in enumerate(tokens) if kinds[id] != _UNUSED}  # padding has no text
    named = {
        f"{ours}_token": tokens[metadata.integer(key, low=0, high=len(tokens) - 1)]
        for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding"), ("unk", "unknown"))
        if (key := f"tokenizer.ggml.{theirs}_token_id") in metadata
    }
    byte_level = metadata.choice("tokenizer.ggml.model", ("gpt2", "llama")) == "gpt2"
    splitting = _SPLITTINGS[metadata.choice("tokenizer.ggml.pre", tuple(_SPLITTINGS))] if byte_level else None
    try:
        tokenizer = (
            _byte_level(metadata, ids, splitting)
            if splitting
            else _sentencepiece(metadata, ids, tokens, named.get("unk_token"))
        )
    except Exception as error:  # the library raises nothing more specific
        raise BraidError(f"{metadata.source}: the vocabulary is damaged: {error}") from None
    added = (
        AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
        for token, kind in zip(tokens, kinds, strict=True)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    )
    tokenizer.add_tokens(list(added))

    ends = {
        kind: ids[named[f"{kind}_token"]]
        for kind, default in (("bos", not splitting or splitting.adds_bos), ("eos", False))
        if metadata.flag(f"tokenizer.ggml.add_{kind}_token", default) and named.get(f"{kind}_token") in ids
    }
    layout = [part for part in ("bos", "$A", "eos") if part == "$A" or part in ends]
    tokenizer.post_processor = processors.TemplateProcessing(layout, special_tokens=list(ends.items()))
    return tokenizer, named
