"""Between text and token ids."""

from braid.text.detokenizer import Detokenizer
from braid.text.loading import load_tokenizer
from braid.text.tokenizer import Tokenizer

__all__ = ["Detokenizer", "Tokenizer", "load_tokenizer"]
