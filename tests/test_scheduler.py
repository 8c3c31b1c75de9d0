"""The scheduler and the cache under random arrivals and aborts, with a stand-in for the model."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from braid import SamplingParams
from braid.batch import PAGE_TOKENS
from braid.cache import CacheManager
from braid.engine import Engine, Limits, Sequence
from braid.sampling import Logprobs, Sample

MAX_LENGTH = 6 * PAGE_TOKENS


def next_token(history):
    return hash(tuple(history)) % 3


class Echo:
    """Keeps token ids where a backend keeps keys, and answers from what it reads back: a page that is wrongly
    shared, freed or reused changes the reply."""

    def __init__(self, num_pages, limits):
        self.pages, self.limits = [[None] * PAGE_TOKENS for _ in range(num_pages)], limits

    def execute(self, batch, draws):
        assert len(batch.token_ids) <= self.limits.num_tokens and len(draws) <= self.limits.num_logit_rows
        assert len(batch.row_starts) - 1 <= self.limits.num_sequences
        tables = {}
        for rows, pages in zip(pairwise(batch.row_starts), pairwise(batch.page_starts), strict=True):
            assert rows[0] < rows[1]
            for row in range(*rows):
                tables[row] = [self.pages[page] for page in batch.pages[slice(*pages)]]
                index, slot = divmod(batch.positions[row], PAGE_TOKENS)
                tables[row][index][slot] = int(batch.token_ids[row])
        samples = []
        for row, draw in zip(batch.logit_rows, draws, strict=True):
            token = next_token([token for page in tables[row] for token in page][: batch.positions[row] + 1])
            samples.append(Sample(token, None if draw.num_logprobs is None else Logprobs(token, 1, (), ())))
        return samples


def sequence_of(prompt, **params):
    return Sequence(prompt, SamplingParams(**params), index=0, seed=0, max_length=MAX_LENGTH, eos_tokens=set())


runs = st.tuples(st.integers(0, 1), st.sampled_from([1, 7, 31, 32, 40]))
prompts = st.lists(runs, min_size=1, max_size=4).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)
events = st.one_of(
    st.tuples(st.just("add"), st.tuples(prompts, st.integers(1, 80), st.sampled_from([None, None, 0]))),
    st.tuples(st.just("abort"), st.integers(0, 100)),
    st.tuples(st.just("step"), st.integers(1, 20)),
)


@settings(max_examples=200)
@given(
    st.lists(events, min_size=10, max_size=40), st.integers(6, 14), st.integers(1, 5), st.integers(1, 90), st.booleans()
)
def test_replies_are_right_and_nothing_leaks(events, num_pages, num_sequences, num_tokens, caching):
    limits, cache = Limits(num_sequences, num_tokens, num_sequences + 6), CacheManager(num_pages, caching)
    engine, sequences = Engine(Echo(num_pages, limits), cache, limits), []

    def step():
        engine.step()
        cache.check([sequence.lease for sequence in engine.scheduler.running])

    for kind, argument in events:
        if kind == "add":
            prompt, max_tokens, prompt_logprobs = argument
            sequences.append(sequence_of(prompt, max_tokens=max_tokens, prompt_logprobs=prompt_logprobs))
            engine.add(sequences[-1])
        elif kind == "abort" and sequences:
            engine.finish(sequences[argument % len(sequences)], "abort")
        elif kind == "step":
            for _ in range(argument):
                step()
    for _ in range(2 * MAX_LENGTH * len(sequences)):
        if all(sequence.finish_reason for sequence in sequences):
            break
        step()

    for sequence in sequences:
        tokens, prompt_length = sequence.token_ids, sequence.num_prompt_tokens
        assert tokens[prompt_length:] == [next_token(tokens[:end]) for end in range(prompt_length, len(tokens))]
        assert sequence.finish_reason == "abort" or len(tokens) == sequence.max_length
        if sequence.params.prompt_logprobs is not None and sequence.finish_reason != "abort":
            scores = [each.logprob for each in sequence.prompt_logprobs]
            assert scores == [next_token(tokens[:end]) for end in range(1, prompt_length)]
    cache.check([])
    assert cache.usage == 0 and not engine.scheduler.running and not engine.scheduler.waiting


def test_a_running_sequence_advances_in_every_step_of_a_long_prefill():
    limits = Limits(4, 16, 4)
    engine = Engine(Echo(20, limits), CacheManager(20, True), limits)
    engine.add(running := sequence_of([1], max_tokens=50))
    engine.step()
    engine.add(sequence_of([0] * 150))
    assert all(running in engine.step() for _ in range(12))


def test_sequences_that_arrive_together_compute_a_shared_prefix_once():
    limits = Limits(4, 512, 4)
    engine = Engine(Echo(20, limits), CacheManager(20, True), limits)
    sequences = [sequence_of([0] * 100 + [last]) for last in range(3)]
    for sequence in sequences:
        engine.add(sequence)
    engine.step()
    engine.step()
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, 96, 96]
