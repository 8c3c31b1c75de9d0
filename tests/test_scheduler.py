"""The scheduler and the cache under random arrivals and aborts, with a stand-in for the model."""

from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from braid import SamplingParams
from braid.cache import CacheManager, Footprint
from braid.core.batch import PAGE_TOKENS, Unit
from braid.core.draw import Logprobs, Sample
from braid.engine import Engine, Limits, Sequence
from braid.engine.drafting.drafter import Drafter
from braid.engine.drafting.length import DraftLength
from braid.engine.pacer import Pacer

MAX_LENGTH = 6 * PAGE_TOKENS


FOOTPRINTS = [Footprint(4), Footprint(1, 5, 0, 40), Footprint(2, 0, 7), Footprint(3, 2, 5, 3)]


def next_token(history):
    return hash(tuple(history)) % 3


class Echo:
    """Keeps token ids where a backend keeps state, and answers from what it reads back. Any unit that is wrongly
    shared, freed or reused shows. All rows are written before any is read, in the order that exposes most."""

    def __init__(self, footprint, budget, limits):
        self.footprint, self.budget, self.limits, self.units = footprint, budget, limits, {}

    def discard(self, units):
        for unit in units:
            self.units.pop(unit, None)

    def table(self, kind, numbers):
        return [
            self.units.setdefault((kind, page), [None] * PAGE_TOKENS) if page >= 0 else [None] * PAGE_TOKENS
            for page in numbers
        ]

    def submit(self, batch, draws):
        return lambda: self.execute(batch, draws)

    def execute(self, batch, draws):
        assert len(batch.token_ids) <= self.limits.num_tokens and len(draws) <= self.limits.num_logit_rows
        assert len(batch.row_starts) - 1 <= self.limits.num_sequences
        written = [slot for slot in batch.row_slots if slot >= 0]
        assert len(written) == len(set(written))
        histories = {}
        for number, (rows, pages) in enumerate(
            zip(pairwise(batch.row_starts), pairwise(batch.page_starts), strict=True)
        ):
            start, tokens = batch.positions[rows[0]], batch.token_ids[slice(*rows)].tolist()
            tables = [self.table(Unit.PAGE, batch.pages[slice(*pages)])]
            tables += [self.table(Unit.WINDOW_PAGE, batch.window_pages[slice(*pages)])] * bool(self.footprint.window)
            for table, (position, token) in product(tables, enumerate(tokens, start)):
                table[position // PAGE_TOKENS][position % PAGE_TOKENS] = token
            history, *windowed = (
                [token for page in table for token in page][: start + len(tokens)] for table in tables
            )
            first = max(start + 1 - self.footprint.window, 0)
            assert all(each[first:] == history[first:] for each in windowed)
            if self.footprint.slot_bytes:  # a slot is [tokens in its state, *its log]
                source, sure = batch.source_slots[number], rows[1] - 1 - batch.num_drafts[number]
                state, *log = self.units[Unit.SLOT, source] if source >= 0 else [[]]
                assert state + log[: batch.num_replayed[number]] == history[:start]
                assert source < 0 or source not in {*batch.row_slots[: rows[0]], *batch.row_slots[rows[1] :]}
            for row in range(*rows):
                histories[row] = history[: batch.positions[row] + 1]
                if self.footprint.slot_bytes and batch.row_slots[row] >= 0:
                    self.units[Unit.SLOT, batch.row_slots[row]] = [histories[row]]
                if self.footprint.slot_bytes and row > sure:
                    self.units[Unit.SLOT, batch.row_slots[sure]].append(histories[row][-1])
        assert sum(self.footprint.unit_bytes[kind] for kind, _ in self.units) <= self.budget
        tokens = [next_token(histories[row]) for row in batch.logit_rows]
        return [
            Sample(token, None if draw.num_logprobs is None else Logprobs(token, 1, (), ()))
            for token, draw in zip(tokens, draws, strict=True)
        ]


class Guesser(Drafter):
    """Right three times in four."""

    def propose(self, chunks):
        for chunk in chunks:
            for _ in range(chunk.max_drafts):
                history = chunk.sequence.token_ids + chunk.drafts
                chunk.drafts.append(next_token(history) + (hash((*history, 7)) % 4 == 0))


def engine_of(footprint, budget, limits, caching=True, num_drafts=0):
    cache = CacheManager(footprint, budget, caching)
    return Engine(Echo(footprint, budget, limits), cache, limits, Guesser(), DraftLength(num_drafts))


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


@pytest.mark.parametrize("footprint", FOOTPRINTS)
@settings(max_examples=150)
@given(
    st.lists(events, min_size=10, max_size=40),
    st.integers(0, 80),
    st.integers(1, 5),
    st.integers(1, 90),
    st.booleans(),
    st.integers(0, 5),
    st.sampled_from([1, 1, 2, 3]),
)
def test_replies_are_right_and_nothing_leaks(
    footprint, events, spare, num_sequences, num_tokens, caching, num_drafts, num_batches
):
    limits = Limits(num_sequences, num_tokens, num_sequences + 6, num_batches=num_batches)
    engine = engine_of(footprint, footprint.least_budget(MAX_LENGTH, num_tokens) + spare, limits, caching, num_drafts)
    cache, sequences = engine.cache, []

    def step():
        engine.step()
        cache.check()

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
        if not engine.has_work:
            break
        step()

    for sequence in sequences:
        tokens, prompt_length = sequence.token_ids, sequence.num_prompt_tokens
        assert tokens[prompt_length:] == [next_token(tokens[:end]) for end in range(prompt_length, len(tokens))]
        assert sequence.finish_reason == "abort" or len(tokens) == sequence.max_length
        if sequence.params.prompt_logprobs is not None and sequence.finish_reason != "abort":
            scores = [each.logprob for each in sequence.prompt_logprobs]
            assert scores == [next_token(tokens[:end]) for end in range(1, prompt_length)]
    cache.check()
    assert cache.held_bytes == 0 and (caching or cache.pools.used_bytes == 0)
    assert not engine.scheduler.running and not engine.scheduler.waiting


def test_a_running_sequence_advances_in_every_step_of_a_long_prefill():
    engine = engine_of(Footprint(1), 20, Limits(4, 16, 4))
    engine.add(running := sequence_of([1], max_tokens=50))
    engine.step()
    engine.add(sequence_of([0] * 150))
    assert all(running in engine.step() for _ in range(12))


def test_a_pipeline_has_a_batch_for_each_stage():
    engine = engine_of(Footprint(1), 20, Limits(8, 64, 8, num_batches=3))
    for number in range(6):
        engine.add(sequence_of([number], max_tokens=50))
    for _ in range(30):
        assert len(engine.step()) == 2 and len(engine.scheduler.under_way) == 4


def test_prefill_chunks_keep_to_their_time():
    pacer, costs = Pacer(0.5), []
    for row_seconds in np.linspace(0.002, 0.006, 30):  # rows get dearer as the context grows
        rows = pacer.max_rows(512, 2, is_streaming=True)
        costs.append(0.03 + rows * row_seconds)
        pacer.note_prefill(rows, costs[-1])
    assert max(costs) < 0.55 and min(costs[3:]) > 0.45
    assert pacer.max_rows(512, 1, is_streaming=False) > 3 * rows and Pacer(None).max_rows(512, 2, True) == 512


@pytest.mark.parametrize("footprint", FOOTPRINTS)
def test_sequences_that_arrive_together_compute_a_shared_prefix_once(footprint):
    engine = engine_of(footprint, 200, Limits(4, 512, 4))
    sequences = [sequence_of([0] * 70 + [last + 1] * 110) for last in range(3)]
    for sequence in sequences:
        engine.add(sequence)
    engine.step()
    engine.step()
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, 64, 64]
