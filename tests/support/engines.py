"""Engines that run on `Echo`, and the check of their replies."""

from echo import Echo, Guesser, inputs_of_sequence, next_token

from braid.cache import CacheManager, Footprint
from braid.engine import Engine
from braid.engine.drafting.length import DraftLength

FOOTPRINTS = [
    Footprint(page_bytes=4),
    Footprint(page_bytes=1, window_page_bytes=5, window=40),
    Footprint(page_bytes=2, slot_bytes=7),
    Footprint(page_bytes=3, window_page_bytes=2, slot_bytes=5, window=3),
]


def engine_of(footprint, budget, limits, *, caching=True, num_drafts=0):
    cache = CacheManager(footprint, budget, caching)
    return Engine(Echo(footprint, budget, limits), cache, limits, Guesser(), DraftLength(num_drafts))


def check_reply(sequence):
    """Asserts that a sequence has the tokens and scores that the model gives when it runs alone."""
    inputs = inputs_of_sequence(sequence)
    prompt_length = sequence.num_prompt_tokens
    assert inputs[prompt_length:] == [next_token(inputs[:end]) for end in range(prompt_length, len(inputs))]
    if sequence.finish_reason == "abort":
        return
    assert len(inputs) == sequence.max_length
    if sequence.params.prompt_logprobs is not None:
        scores = [logprobs.logprob for logprobs in sequence.prompt_logprobs]
        assert scores == [next_token(inputs[:end]) for end in range(1, prompt_length)]
