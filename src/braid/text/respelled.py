"""Runs a tokenizer, or a copy of it that finds its added tokens by other spellings."""

import secrets
from collections.abc import Mapping

import tokenizers
from tokenizers import AddedToken

_LONG_TEXT_CHARACTERS = 2**13  # a longer text is encoded by a call that lets other threads run


def encode_with(tokenizer: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool = False) -> list[int]:
    """Returns the text's token ids."""
    if len(text) > _LONG_TEXT_CHARACTERS:
        (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    else:
        encoding = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    return list(encoding.ids)


class Respelled:
    """A tokenizer that shares another's vocabulary and merges, and so is quick to make. It adds no BOS or EOS."""

    def __init__(self, original: tokenizers.Tokenizer, spellings: Mapping[int, str]) -> None:
        """`spellings` says, by id, how each added token is to be found in a text."""
        self._inner = tokenizers.Tokenizer(original.model)
        self._inner.normalizer = original.normalizer
        self._inner.pre_tokenizer = original.pre_tokenizer

        # The library numbers added tokens from the vocabulary's size on. If its ids have gaps, some of those are taken.
        ids = original.get_vocab(with_added_tokens=False).values()
        num_gaps = max(ids, default=-1) + 1 - len(ids)
        self._inner.add_tokens([secrets.token_hex() for _ in range(num_gaps)])

        added = original.get_added_tokens_decoder()
        self._inner.add_tokens([_respelled(added[token], spelling) for token, spelling in spellings.items()])
        self._original_ids = {self._inner.token_to_id(spelling): token for token, spelling in spellings.items()}

    def encode(self, text: str) -> list[int]:
        """Returns the text's token ids, as the original numbers them."""
        original_ids = self._original_ids
        return [original_ids.get(token, token) for token in encode_with(self._inner, text)]


def _respelled(token: AddedToken, spelling: str) -> AddedToken:
    return AddedToken(
        spelling, single_word=token.single_word, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
    )
