"""Converts between text and token ids, and between conversations and prompts."""

from braid.text.detokenizer import Detokenizer
from braid.text.loading import ModelText, load_text
from braid.text.tokenizer import Tokenizer

__all__ = ["Detokenizer", "ModelText", "Tokenizer", "load_text"]
