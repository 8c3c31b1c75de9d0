"""Each pre-tokenizer that a GGUF file can name cuts, merges and opens text as its models' tokenizers do."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, decoders, pre_tokenizers

from braid import BraidError, StructuredOutputsParams
from braid.checkpoint import Config
from braid.text.codec import Codec
from braid.text.constraint import constraint_for
from braid.text.gguf_vocabulary import build_tokenizer
from braid.text.matcher import Vocabulary

# "abc" is a token that the merges cannot reach, because they join "b" and "c" first.
TOKENS = ["<s>", "ab", "bc", "abc", *sorted(pre_tokenizers.ByteLevel.alphabet())]
MERGES = ["b c", "a b", "ab c"]
NORMAL = 1
CONTROL = 3

# The patterns with which the models' own tokenizers cut text.
PUBLISHED_PATTERNS = {
    "tekken": (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
    "glm4": (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}


def tokenizer_for(pre, **settings):
    values = {
        "model": "gpt2",
        "pre": pre,
        "tokens": TOKENS,
        "token_type": [CONTROL] + [NORMAL] * (len(TOKENS) - 1),
        "merges": MERGES,
        "bos_token_id": 0,
        **settings,
    }
    metadata = Config({f"tokenizer.ggml.{key}": value for key, value in values.items()}, "a.gguf")
    tokenizer, _ = build_tokenizer(metadata)
    return tokenizer


def words_of(pre, text):
    pieces = tokenizer_for(pre).pre_tokenizer.pre_tokenize_str(text)
    return [decoders.ByteLevel().decode([piece]) for piece, _ in pieces]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("parseHTTPReply toJSON", ["parse", "HTTPReply", " to", "JSON"]),
        ("привет ПриветМир", ["привет", " Привет", "Мир"]),
        ("it'sure I'LL", ["it", "'sure", " I", "'LL"]),
        ("in 2025", ["in", " ", "2", "0", "2", "5"]),
        ("x;\n// y", ["x", ";\n//", " y"]),
        ("cafe\u0301s 你好", ["cafe\u0301s", " 你好"]),
        ("a   b \n\n c", ["a", "  ", " b", " \n\n", " c"]),
    ],
)
def test_tekken_cuts_at_capitals_and_at_every_digit(text, expected):
    assert words_of("tekken", text) == expected


@pytest.mark.parametrize("pre", ["glm4", "chatglm-bpe"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("parseHTTPReply toJSON", ["parseHTTPReply", " toJSON"]),
        ("it'sure I'LL", ["it", "'s", "ure", " I", "'LL"]),
        ("in 2025", ["in", " ", "202", "5"]),
        ("x;\n// y", ["x", ";\n", "//", " y"]),
        ("cafe\u0301s 你好", ["cafe", "\u0301s", " 你好"]),
        ("a   b \n\n c", ["a", "  ", " b", " \n\n", " c"]),
    ],
)
def test_glm_cuts_at_contractions_and_at_every_third_digit(pre, text, expected):
    assert words_of(pre, text) == expected


@pytest.mark.parametrize("pre", PUBLISHED_PATTERNS)
@given(st.text("aAsSlLéÉǅʰ你\u0301'/;1٣ \t\r\n", max_size=20))
def test_any_text_is_cut_as_by_the_published_pattern(pre, text):
    published = pre_tokenizers.Split(Regex(PUBLISHED_PATTERNS[pre]), behavior="isolated")
    assert words_of(pre, text) == [word for word, _ in published.pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [("tekken", ["abc"]), ("glm4", ["abc"]), ("llama3", ["abc"]), ("chatglm-bpe", ["a", "bc"]), ("qwen2", ["a", "bc"])],
)
def test_whether_a_word_that_is_a_token_skips_the_merges(pre, expected):
    tokenizer = tokenizer_for(pre)
    assert tokenizer.encode("abc", add_special_tokens=False).tokens == expected
    assert tokenizer.encode("abcd", add_special_tokens=False).tokens == ["a", "bc", "d"]


@pytest.mark.parametrize(
    ("pre", "default"), [("tekken", [0]), ("llama3", [0]), ("glm4", []), ("chatglm-bpe", []), ("qwen2", [])]
)
def test_bos_follows_the_file_and_otherwise_the_pre_tokenizer(pre, default):
    assert tokenizer_for(pre).encode("").ids == default
    assert tokenizer_for(pre, add_bos_token=True).encode("").ids == [0]
    assert tokenizer_for(pre, add_bos_token=False).encode("").ids == []


@pytest.mark.parametrize(
    ("pre", "expected"), [("tekken", "e\u0301"), ("glm4", "e\u0301"), ("chatglm-bpe", "e\u0301"), ("qwen2", "\u00e9")]
)
def test_whether_text_is_normalized(pre, expected):
    tokenizer = tokenizer_for(pre)
    assert tokenizer.decode(tokenizer.encode("e\u0301").ids) == expected


def test_an_unknown_pre_tokenizer_is_refused_with_the_known_ones():
    with pytest.raises(BraidError, match=r"tokenizer\.ggml\.pre.*tokenizer=.*tekken"):
        tokenizer_for("other")


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("default", ["It", "'", "s", " ", "123", "45", " ", "+=", " x你好", "\n"]),
        ("command-r", ["It", "'s", " ", "1", "2", "3", "4", "5", " +=", " x你好", "\n"]),
        ("falcon3", ["It", "'s", " ", "123", "45", " +=", " x你好", "\n"]),
        ("deepseek-coder", ["It", "'", "s", " ", "1", "2", "3", "4", "5", " +=", " x", "你好", "\n"]),
        ("deepseek-llm", ["It", "'", "s", " ", "12345", " +=", " x", "你好", "\n"]),
        ("gpt-4o", ["It's", " ", "123", "45", " +=", " x你好", "\n"]),
    ],
)
def test_each_splitting_cuts_in_its_own_way(pre, expected):
    assert words_of(pre, "It's 12345 += x你好\n") == expected


def test_a_file_that_names_no_splitting_gets_the_default_and_a_warning(caplog):
    assert words_of(None, "12345") == ["123", "45"]
    assert "tokenizer=" in caplog.text


def test_sentencepiece_never_merges_text_into_a_control_token():
    tokens = ["<s>", "<", "s", ">", "<s"]
    settings = {"tokens": tokens, "token_type": [CONTROL] + [NORMAL] * 4, "scores": [0.0] * 5}
    tokenizer = tokenizer_for(None, model="llama", add_space_prefix=False, **settings)
    tokenizer.encode_special_tokens = True
    assert tokenizer.encode("<s>", add_special_tokens=False).tokens == ["<s", ">"]


def test_an_end_of_turn_that_the_file_calls_a_word_is_a_control_token():
    tokens = [*TOKENS, "<|im_end|>", "</s>"]
    tokenizer = tokenizer_for("qwen2", tokens=tokens, token_type=[NORMAL] * len(tokens))
    assert tokenizer.encode("<|im_end|></s>").tokens == ["<|im_end|>", "<", "/", "s", ">"]
    assert tokenizer.decode([len(TOKENS)], skip_special_tokens=True) == ""


def test_a_grammar_over_sentencepiece_adds_no_space():
    words = ["</s>", "▁", "n", "o", "▁n", "no", "▁no"]
    settings = {"tokens": words, "token_type": [CONTROL] + [NORMAL] * 6, "scores": [0.0] * 7}
    codec = Codec(tokenizer_for(None, model="llama", add_space_prefix=True, **settings))
    outputs = StructuredOutputsParams(choice=["no no"])
    held = constraint_for(Vocabulary(codec, len(words), {0}), outputs, None, start="answer", num_choices=1)

    def allowed_after(*drafts):
        mask = int.from_bytes(held.allowed([words.index(word) for word in drafts])[0], "little")
        return {word for token, word in enumerate(words) if mask >> token & 1}

    assert allowed_after() == {"n", "no"}
    assert allowed_after("no") == {"▁", "▁n", "▁no"}
    assert allowed_after("no", "▁no") == {"</s>"}
