"""No request keeps another waiting, counted in steps of an engine with a stand-in for the model."""

import itertools
import logging
import random
import time
from types import SimpleNamespace

import pytest
from engines import FOOTPRINTS, check_reply, engine_of

from braid import SamplingParams
from braid.cache import Footprint
from braid.engine import Limits, Sequence
from braid.engine.admission import PATIENCE
from braid.engine.sequence import IDLE_PRIORITY
from braid.frontend.request import Request
from braid.frontend.tracker import RequestTracker
from braid.runtime.ranks.replicas import Replicas

PLAIN = Footprint(page_bytes=1)
AMPLE = 10**6
SLOWEST_PACE = 1e-12  # seconds for a step, which no step keeps to, so each has the fewest rows
NUMBERS = itertools.count()


def limits_of(num_sequences=8, num_tokens=64, **others):
    return Limits(num_sequences, num_tokens, num_logit_rows=num_tokens, **others)


def new_prompt(length):
    """Returns a prompt that shares no page with any other."""
    return [next(NUMBERS)] * length


def choices_of(prompt, *, n=1, max_tokens=1, priority=0, constraint=None, **params):
    """Returns the sequences of one request."""
    request_id = str(next(NUMBERS))
    return [
        Sequence(
            prompt,
            SamplingParams(max_tokens=max_tokens, **params),
            index=index,
            seed=0,
            max_length=10**5,
            eos_tokens=set(),
            constraint=constraint,
            request_id=request_id,
            priority=priority,
            is_prefill_only=priority == IDLE_PRIORITY,
        )
        for index in range(n)
    ]


def submit(engine, prompt, **keywords):
    """Adds a request, given its prompt or that prompt's length, and returns its last sequence."""
    sequences = choices_of(new_prompt(prompt) if isinstance(prompt, int) else prompt, **keywords)
    for sequence in sequences:
        engine.add(sequence)
    return sequences[-1]


def run(engine, num_steps):
    for _ in range(num_steps):
        engine.step()


def steps_until(engine, is_done, before_each=lambda: None):
    for num_steps in range(2000):
        if is_done():
            return num_steps
        before_each()
        engine.step()
    raise AssertionError("it is starved")


def steps_to_first_token(engine, sequence, **keywords):
    return steps_until(engine, lambda: sequence.num_generated, **keywords)


def finish_all(engine):
    return steps_until(engine, lambda: not engine.has_work)


def num_committed(sequence):
    return sequence.lease.num_committed if sequence.lease else 0


@pytest.mark.parametrize("num_batches", [1, 2, 3])
@pytest.mark.parametrize("seconds", [None, SLOWEST_PACE])
@pytest.mark.parametrize("num_long", [1, 5, 200])
@pytest.mark.parametrize("prompt_logprobs", [None, 0])
def test_a_newcomer_does_not_wait_for_long_prompts(num_long, seconds, num_batches, prompt_logprobs):
    limits = limits_of(seconds=seconds, num_batches=num_batches)
    engine = engine_of(PLAIN, AMPLE, limits, num_drafts=3)
    for _ in range(2):
        submit(engine, 1, max_tokens=500)
    for _ in range(num_long):
        submit(engine, 32_000 if num_long < 200 else 3200, prompt_logprobs=prompt_logprobs)
    run(engine, 5)
    # A batch takes a step for each stage, so that is the least that there can be.
    assert steps_to_first_token(engine, submit(engine, 10)) <= num_batches


@pytest.mark.parametrize("footprint", FOOTPRINTS)
def test_a_long_history_from_the_cache_counts_as_a_short_prompt(footprint):
    engine = engine_of(footprint, AMPLE, limits_of())
    history = new_prompt(1000)
    submit(engine, history)
    finish_all(engine)
    for _ in range(20):
        submit(engine, 900)
    run(engine, 2)
    assert steps_to_first_token(engine, submit(engine, history + new_prompt(10))) == 1


def test_short_prompts_do_not_starve_a_long_one():
    engine = engine_of(PLAIN, AMPLE, limits_of(num_sequences=4, num_tokens=60))
    long = submit(engine, 600)

    def flood():
        for _ in range(8):
            submit(engine, 20)

    assert steps_to_first_token(engine, long, before_each=flood) <= 600 // 20


def test_a_lone_request_has_the_whole_step_and_all_of_its_drafts():
    engine = engine_of(PLAIN, AMPLE, limits_of(), num_drafts=5)
    assert steps_to_first_token(engine, submit(engine, 640, max_tokens=100)) == 10
    run(engine, 4)
    assert engine.metrics()["spec_decode_num_draft_tokens"] == 4 * 5


@pytest.mark.parametrize("limits", [limits_of(64, 512, seconds=SLOWEST_PACE), limits_of(64, 40)])
def test_drafts_give_way_to_a_newcomer(limits):
    engine = engine_of(PLAIN, AMPLE, limits, num_drafts=3)
    for _ in range(24):
        submit(engine, 1, max_tokens=500)
    run(engine, 5)
    assert engine.metrics()["spec_decode_num_draft_tokens"] > 0
    assert steps_to_first_token(engine, submit(engine, 10)) == 1


def test_a_stream_goes_on_drafting_beside_a_long_prompt():
    engine = engine_of(PLAIN, AMPLE, limits_of(), num_drafts=3)
    submit(engine, 1, max_tokens=500)
    submit(engine, 1000)
    run(engine, 5)
    assert engine.metrics()["spec_decode_num_draft_tokens"] == 4 * 3


@pytest.mark.parametrize(
    ("limits", "budget"),
    [
        (limits_of(64, 512), AMPLE),
        (limits_of(64, 512, num_batches=2), AMPLE),
        (limits_of(256, 32), AMPLE),
        (limits_of(256, 512), 20),
    ],
    ids=["places", "places of a pipeline", "rows", "memory"],
)
def test_many_choices_do_not_keep_a_newcomer_out(limits, budget):
    engine = engine_of(PLAIN, budget, limits)
    last_choice = submit(engine, 2, n=128, max_tokens=20)
    run(engine, 6)
    assert engine.metrics()["num_requests_waiting"] > 0
    assert steps_to_first_token(engine, submit(engine, 10)) <= limits.num_batches
    finish_all(engine)
    check_reply(last_choice)


def test_the_prompts_of_one_call_share_places_as_one_request():
    engine = engine_of(PLAIN, AMPLE, limits_of())
    prompts = [choices_of(new_prompt(2), max_tokens=50) for _ in range(30)]
    requests = [Request(each[0].request_id, None, each, detokenizer=None, spell=str) for each in prompts]
    RequestTracker(engine).add_together(requests)
    run(engine, 3)
    assert steps_to_first_token(engine, submit(engine, 10)) == 1


def test_requests_with_many_choices_get_equal_places_and_then_keep_them():
    engine = engine_of(PLAIN, AMPLE, limits_of())
    first = submit(engine, 2, n=20, max_tokens=100)
    run(engine, 2)
    submit(engine, 2, n=20, max_tokens=100)
    run(engine, 20)
    assert sum(sequence.request_id == first.request_id for sequence in engine.scheduler.running) == 4
    assert engine.metrics()["num_preemptions"] == 4


@pytest.mark.parametrize("footprint", FOOTPRINTS)
def test_requests_that_wait_for_a_prefix_hold_nobody_up(footprint):
    engine = engine_of(footprint, AMPLE, limits_of())
    shared = new_prompt(640)
    followers = [submit(engine, shared + new_prompt(5)) for _ in range(100)][1:]
    run(engine, 2)
    assert steps_to_first_token(engine, submit(engine, 10)) == 1
    finish_all(engine)
    assert {follower.num_cached_tokens for follower in followers} == {640}


def test_a_request_does_not_wait_for_a_prefix_that_is_not_moving():
    engine = engine_of(PLAIN, AMPLE, limits_of())
    shared = new_prompt(128)
    submit(engine, shared + new_prompt(3000), priority=1)
    run(engine, 1)
    submit(engine, 3000)
    run(engine, 1)
    follower = submit(engine, shared + new_prompt(5))
    assert steps_to_first_token(engine, follower) <= 3
    assert follower.num_cached_tokens == 128


@pytest.mark.parametrize("num_batches", [1, 2])
@pytest.mark.parametrize("max_tokens", [10, 400])
def test_requests_that_lack_memory_are_passed_but_not_starved(max_tokens, num_batches):
    engine = engine_of(PLAIN, budget=50, limits=limits_of(4, 512, num_batches=num_batches))
    holder = submit(engine, 500, max_tokens=10)
    large = [submit(engine, 1590) for _ in range(100)]
    run(engine, 2)
    small = submit(engine, 10, max_tokens=max_tokens)
    assert steps_to_first_token(engine, small) <= num_batches
    assert holder.finish_reason is None

    num_steps = steps_to_first_token(engine, large[0], before_each=lambda: submit(engine, 10, max_tokens=max_tokens))
    if max_tokens < PATIENCE:
        assert num_steps < 50
        assert engine.metrics()["num_preemptions"] == 0
    else:
        assert num_steps < PATIENCE + 50


def test_the_cost_of_a_step_does_not_grow_with_the_queue(monkeypatch):
    def num_lookups(num_waiting):
        engine = engine_of(PLAIN, budget=20, limits=limits_of())
        submit(engine, 300, max_tokens=100)
        for _ in range(num_waiting):
            submit(engine, 500)
        run(engine, 10)
        lookups = []
        real = engine.cache.num_reusable
        monkeypatch.setattr(engine.cache, "num_reusable", lambda *arguments: lookups.append(0) or real(*arguments))
        run(engine, 10)
        return len(lookups)

    assert 0 < num_lookups(1000) == num_lookups(3)


def order_of_ends(engine, sequences):
    ended = []
    while engine.has_work:
        ended += [sequences.index(sequence) for sequence in engine.step() if sequence.finish_reason]
    return ended


def test_priority_orders_admission_and_arrival_breaks_ties():
    engine = engine_of(PLAIN, AMPLE, limits_of(num_sequences=1))
    priorities = [0, 5, -3, 0, -3, 2]
    sequences = [submit(engine, 30 - number, priority=priority) for number, priority in enumerate(priorities)]
    assert order_of_ends(engine, sequences) == [2, 4, 0, 3, 5, 1]


def test_priority_orders_the_rows_of_a_step_and_leaves_some_to_the_others():
    engine = engine_of(PLAIN, AMPLE, limits_of())
    ordinary = submit(engine, 640)
    run(engine, 2)
    urgent = submit(engine, 900, priority=-1)
    run(engine, 2)
    assert num_committed(ordinary) > 128
    assert steps_to_first_token(engine, submit(engine, 10)) <= 3
    assert order_of_ends(engine, [ordinary, urgent]) == [1, 0]


def test_priority_orders_drafts():
    engine = engine_of(PLAIN, AMPLE, limits_of(num_tokens=5), num_drafts=3)
    submit(engine, 1, max_tokens=50)
    urgent = submit(engine, 1, max_tokens=50, priority=-1)
    run(engine, 1)
    chunks = engine.scheduler.schedule()
    assert [(chunk.sequence is urgent, chunk.max_drafts) for chunk in chunks] == [(True, 3), (False, 0)]


@pytest.mark.parametrize(("num_sequences", "budget"), [(1, AMPLE), (8, 4)], ids=["a place", "memory"])
def test_a_better_priority_takes_what_it_needs_from_a_worse_one(num_sequences, budget):
    engine = engine_of(PLAIN, budget, limits_of(num_sequences))
    ordinary = submit(engine, 70, max_tokens=50)
    run(engine, 3)
    urgent = submit(engine, 40, max_tokens=50, priority=-1)
    assert steps_to_first_token(engine, urgent) == 1
    assert order_of_ends(engine, [ordinary, urgent]) == [1, 0]
    check_reply(ordinary)


def test_the_worst_priority_is_preempted_when_replies_outgrow_the_cache():
    engine = engine_of(PLAIN, budget=4, limits=limits_of())
    older = submit(engine, 10, max_tokens=110, priority=1)
    run(engine, 3)
    younger = submit(engine, 10, max_tokens=110)
    assert steps_until(engine, lambda: younger.finish_reason) == 110
    assert older.finish_reason is None


@pytest.mark.parametrize(("num_sequences", "budget"), [(1, AMPLE), (8, 4)], ids=["a place", "memory"])
def test_a_paused_sequence_is_no_work_and_gives_way(num_sequences, budget):
    engine = engine_of(PLAIN, budget, limits_of(num_sequences))
    paused = submit(engine, 70, max_tokens=50, priority=-1)
    run(engine, 3)
    paused.is_paused = True
    assert not engine.has_work
    assert steps_to_first_token(engine, submit(engine, 40)) == 1
    assert not engine.has_work
    assert paused.num_generated == 2
    paused.is_paused = False
    finish_all(engine)
    check_reply(paused)


def test_nobody_waits_for_the_prefix_of_a_paused_sequence():
    engine = engine_of(PLAIN, AMPLE, limits_of())
    shared = new_prompt(320)
    leader = submit(engine, shared + new_prompt(1000))
    follower = submit(engine, shared + new_prompt(1))
    run(engine, 2)
    leader.is_paused = True
    assert steps_to_first_token(engine, follower) == 4


@pytest.mark.parametrize("is_aborted", [False, True])
@pytest.mark.parametrize("limits", [limits_of(1, 100), limits_of(seconds=SLOWEST_PACE), limits_of(num_batches=2)])
@pytest.mark.parametrize("footprint", FOOTPRINTS)
def test_a_request_takes_over_from_idle_work(footprint, limits, is_aborted):
    engine = engine_of(footprint, AMPLE, limits)
    history = new_prompt(1000)
    idle = submit(engine, history, priority=IDLE_PRIORITY)
    run(engine, 7)
    num_computed = num_committed(idle)
    assert num_computed > 100
    if is_aborted:
        engine.finish(idle, "abort")
    turn = submit(engine, history + new_prompt(10))
    run(engine, 1)
    assert turn.num_cached_tokens == num_computed // 32 * 32
    assert idle.lease is None
    finish_all(engine)
    check_reply(turn)
    assert engine.executor.num_rows < 1010 + 2 * 32


def test_idle_work_waits_for_all_requests_and_is_in_no_metric():
    engine = engine_of(PLAIN, AMPLE, limits_of())
    request = submit(engine, 5, max_tokens=10)
    idle = submit(engine, 200, priority=IDLE_PRIORITY)
    run(engine, 10)
    assert request.finish_reason
    assert engine.executor.num_rows == 5 + 9
    metrics = engine.metrics()
    assert metrics["num_requests_waiting"] == 0
    assert finish_all(engine) == 4
    assert idle.finish_reason == "length"
    assert engine.metrics() == metrics


@pytest.mark.parametrize(("num_sequences", "budget"), [(1, AMPLE), (8, 4)], ids=["a place", "memory"])
def test_idle_work_neither_preempts_a_paused_sequence_nor_spins(num_sequences, budget):
    engine = engine_of(PLAIN, budget, limits_of(num_sequences))
    paused = submit(engine, 70, max_tokens=50)
    run(engine, 3)
    paused.is_paused = True
    idle = submit(engine, 100, priority=IDLE_PRIORITY)
    assert finish_all(engine) == 1
    assert paused.lease is not None
    engine.finish(paused, "abort")
    finish_all(engine)
    assert idle.finish_reason == "length"


class Clock:
    """Stands in for the clocks. A batch takes a millisecond for each row and 10 more, and a mask takes 100."""

    def __init__(self, engine, monkeypatch):
        self.seconds = 0.0
        execute = engine.executor.execute

        def timed_execute(batch, draws):
            self.seconds += 0.010 + 0.001 * len(batch.token_ids)
            return execute(batch, draws)

        engine.executor.execute = timed_execute
        monkeypatch.setattr(time, "perf_counter", lambda: self.seconds)
        monkeypatch.setattr(time, "thread_time", lambda: self.seconds)

    def allowed(self, drafts):
        self.seconds += 0.100
        return b"", False

    def advance(self, token):
        pass


def test_a_slow_constraint_costs_its_own_request(monkeypatch):
    engine = engine_of(PLAIN, AMPLE, limits_of())
    clock = Clock(engine, monkeypatch)
    slow = submit(engine, 1, n=4, max_tokens=50, constraint=clock)
    run(engine, 5)
    assert slow.num_generated == 5  # alone, it sits no step out

    start = clock.seconds
    neighbour = submit(engine, 1, max_tokens=400)
    steps_until(engine, lambda: neighbour.finish_reason)
    assert clock.seconds - start < 2.2 * 400 * 0.011
    assert slow.num_generated > 10


def test_slow_masks_do_not_shrink_the_chunks_of_a_prompt(monkeypatch):
    engine = engine_of(PLAIN, AMPLE, limits_of(num_tokens=512, seconds=0.1))
    submit(engine, 1, max_tokens=500, constraint=Clock(engine, monkeypatch))
    prompt = submit(engine, 2000)
    run(engine, 6)
    for _ in range(6):
        before = num_committed(prompt)
        engine.step()
        assert num_committed(prompt) - before > 80


def test_a_long_prompt_is_logged_every_few_seconds(monkeypatch, caplog):
    engine = engine_of(PLAIN, AMPLE, limits_of(num_tokens=1))
    Clock(engine, monkeypatch)
    caplog.set_level(logging.INFO, logger="braid")
    submit(engine, 100, max_tokens=500)
    submit(engine, 1000)
    finish_all(engine)
    assert caplog.messages == [f"reading a prompt: {done} of 1000 tokens, at 91 a second" for done in (455, 910)]


@pytest.mark.parametrize("num_drafts", [0, 4])
@pytest.mark.parametrize("footprint", FOOTPRINTS)
def test_interleaved_conversations_recompute_at_most_64_old_tokens(footprint, num_drafts):
    """Each history has the last prompt and reply, but for an ending of up to 32 tokens that is cut or respelled."""
    rng = random.Random(0)
    engine = engine_of(footprint, AMPLE, limits_of(num_sequences=3), num_drafts=num_drafts)
    system = new_prompt(100)
    turns = [submit(engine, system + new_prompt(9)) for _ in range(4)]
    for _ in range(8):
        finish_all(engine)
        previous = turns
        turns = []
        for turn in previous:
            num_changed = rng.randint(0, min(turn.num_generated, 32))
            history = turn.token_ids[: len(turn.token_ids) - num_changed]
            turns.append(submit(engine, history + new_prompt(rng.randint(1, 40)), max_tokens=rng.randint(1, 100)))
        finish_all(engine)
        for before, turn in zip(previous, turns, strict=True):
            assert len(before.token_ids) - turn.num_cached_tokens <= 64


@pytest.fixture
def replicate():
    """replicate(engines) is those engines as one, whose threads end with the test."""
    endings = []
    yield lambda engines: Replicas(engines, SimpleNamespace(on_end=endings.append, close=lambda: None), None)
    for end in endings:
        end()


def test_only_equal_and_better_priorities_make_a_replica_busy(replicate):
    engines = [engine_of(PLAIN, AMPLE, limits_of()) for _ in range(2)]
    replicas = replicate(engines)
    history = new_prompt(64)
    first = submit(replicas, history)
    finish_all(replicas)
    replicas.finish(first, "length")
    turns = [submit(replicas, history + new_prompt(1), priority=priority) for priority in (1, 1, 1, 1, 1, 0, 1)]
    finish_all(replicas)
    assert [turn.num_cached_tokens for turn in turns] == [64] * 6 + [0]


def test_replicas_in_lockstep_do_idle_work_only_while_none_has_a_request(replicate):
    engines = [engine_of(PLAIN, AMPLE, limits_of()) for _ in range(2)]
    for engine in engines:
        engine.in_lockstep = True
    replicas = replicate(engines)
    request = submit(replicas, 5, max_tokens=50)
    idle = submit(replicas, 200, priority=IDLE_PRIORITY)
    run(replicas, 10)
    assert [engine.executor.num_rows for engine in engines] == [5 + 9, 0]
    request.is_paused = True
    assert finish_all(replicas) == 4
    assert idle.finish_reason == "length"
