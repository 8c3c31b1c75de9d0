"""Requests: where the engine's sequences meet text and become results."""

from braid.requests.dispatcher import Dispatcher
from braid.requests.ledger import Ledger
from braid.requests.prompts import Prompt, PromptReader
from braid.requests.request import Request

__all__ = ["Dispatcher", "Ledger", "Prompt", "PromptReader", "Request"]
