"""Each case gives the same arrays on every backend, but for a tolerance on each row's relative error."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from braid.conformance.trial import Array, Trial, rows_batch
from braid.conformance.weights import FORMATS, floats, random_weight
from braid.core.batch import Batch, CacheSpec
from braid.core.draw import Draw
from braid.ops import Activation, Conv, DeltaRule, Experts, Hidden, KVState, Linear, Mlp, Norm, Rope, Router, State

Results = Iterator[Array]

_EXACT = 1e-5
_HALF = 4e-3  # a cache in binary16, or products in TF32
_NARROW = 0.03  # activations in bfloat16 or in 8 bits


def _embed(trial: Trial, name: str) -> Results:
    table = random_weight(name, 43, 512, trial.rng)
    yield trial.start().compile(lambda ops, batch: ops.embed(table, batch, 1.5))(rows_batch(range(43)))


def _linear(trial: Trial, name: str) -> Results:
    layer = Linear(random_weight(name, 275, 512, trial.rng), floats(10 * trial.normal(275)), 0.5)
    run = trial.start().compile(lambda ops, batch, x: ops.linear(x, layer)[0], trial.normal(70, 512))
    yield from (run(rows_batch(range(count))) for count in (1, 70))


def _odd_linear(trial: Trial) -> Results:
    groups = trial.rng.permutation(384) // 128
    shuffled = replace(random_weight("INT4", 40, 384, trial.rng), groups=lambda: groups)
    layers = [Linear(shuffled, floats(trial.normal(40))), Linear(random_weight("Q8_0", 33, 384, trial.rng))]
    yield trial.run(lambda ops, batch, x: ops.concat(*ops.linear(x, *layers)), trial.normal(9, 384))
    yield trial.compile(lambda ops, batch: ops.embed(shuffled, batch, 1.0))(rows_batch(range(5)))
    layers = [Linear(random_weight(name, 21, 150, trial.rng), floats(trial.normal(21))) for name in ("FP8", "BF16")]
    yield trial.run(lambda ops, batch, x: ops.concat(*ops.linear(x, *layers)), trial.normal(9, 150))


def _rows(trial: Trial) -> Results:
    x, y, columns, table = *30 * trial.normal(2, 9, 45), trial.rng.permutation(99)[:90], floats(trial.normal(4, 7))
    yield trial.run(lambda ops, _, x, y: ops.add(ops.silu_gate(ops.sigmoid_gate(x, y), y), x, 0.3), x, y)
    yield trial.run(lambda ops, _, x, y: ops.spread(ops.concat(x, y), columns, 99), x, y)
    batch = rows_batch(range(9))._replace(logit_rows=np.array([7, 8], np.int32))
    yield trial.compile(lambda ops, batch, x: ops.take_logit_rows(x, batch), x)(batch)
    yield trial.compile(lambda ops, batch: ops.embed(table, batch, 2.0, 3))(batch)


def _draft_logits(trial: Trial) -> Results:
    head, batch = Linear(floats(trial.normal(100, 20))), rows_batch([0, 1])
    run = trial.start().compile(lambda ops, batch, x: ops.draft_logits(x, head, batch, 64), trial.normal(2, 20))
    yield run(batch)
    yield run(batch._replace(head_strips=np.array([0, 3, 5, 9], np.int32)))[:, [*range(32, 64), *range(96, 100)]]


def _norm_and_rope(trial: Trial, width: int) -> Results:
    norm, rope = Norm(floats(trial.normal(width)), 1e-3), Rope(width, trial.rng.random(width // 3, np.float32), 1.2)
    x = trial.normal(70, 3 * width)
    yield trial.run(lambda ops, batch, x: ops.rope(ops.norm(x, norm), rope, batch), x)
    run = trial.compile(lambda ops, batch, x: ops.rope(ops.take_logit_rows(x, batch), rope, batch, norm), x)
    yield run(rows_batch(range(70))._replace(logit_rows=np.array([68, 69], np.int32)))


def _mlp(trial: Trial, activation: Activation) -> Results:
    identity = Linear(floats(np.eye(45)))
    mlp = Mlp(identity, identity, identity, activation)
    yield trial.run(lambda ops, _, x: ops.gated_mlp(x, mlp), trial.normal(20, 45) * np.geomspace(0.5, 30, 20)[:, None])


def _route(trial: Trial) -> Results:
    logits, shared = trial.normal(40, 42), trial.normal(40, 1)
    grouped = Router(5, True, True, floats(trial.normal(42) - 1), num_groups=7, top_groups=2, scale=2.5)
    for router, inputs in ((Router(5, False), [logits]), (Router(1, True), [logits]), (grouped, [logits, shared])):
        yield from np.hsplit(trial.run(lambda ops, _, x, *rest, router=router: ops.route(x, router, *rest), *inputs), 2)


def _experts(trial: Trial) -> Results:
    def expert(*names: str, width: int = 256) -> Mlp:
        shapes = ((width, 256), (width, 256), (256, width))
        weights = (random_weight(name, *shape, trial.rng) for name, shape in zip(names, shapes, strict=True))
        gate, up, down = (Linear(weight, floats(trial.normal(weight.num_rows)), 0.03) for weight in weights)
        return Mlp(gate, up, down)

    mlps = [expert("Q4_K", "INT4", "Q6_K") for _ in range(3)] + [expert("BF16", "F16", "F32", width=40)]
    experts, router = Experts(mlps[1:]), Router(2, renormalize=True)
    run = trial.start(peers=_Mirror()).compile(
        lambda ops, _, x, logits: ops.experts(x, ops.route(logits, router), experts),
        *(trial.normal(120, width) for width in (256, 3)),
    )
    yield run(rows_batch(range(120)))
    trial.backend.replace_experts(experts, [mlps[2], mlps[0], mlps[3]])
    yield run(rows_batch(range(3)))


def _steps(lengths: Sequence[int]) -> Iterator[Batch]:
    """Three sequences in ragged prefill chunks, and then with drafts, of which some turn out right. Each has scattered
    pages, and slots that change."""
    rng = np.random.default_rng(1)
    tables, done, sources, replayed = rng.permutation(60).reshape(3, 20), np.zeros(3, int), [-1] * 3, [0] * 3
    plans = [
        (lengths, (0, 0, 0)),
        ((37, 1, 2), (0, 0, 0)),
        ((1, 1, 1), (3, 0, 2)),
        ((1, 1, 1), (1, 3, 0)),
        ((1, 1, 1), (0, 0, 0)),
    ]
    for number, (sure, drafts) in enumerate(plans):
        counts = np.add(sure, drafts)
        starts = [0, *accumulate(counts)]
        positions = [
            position for first, count in zip(done, counts, strict=True) for position in range(first, first + count)
        ]
        slots, targets = [-1] * starts[-1], [3 * (number // 2) + sequence for sequence in range(3)]
        for sequence, start in enumerate(starts[:-1]):
            slots[start + sure[sequence] // 2] = 20 + sequence  # a checkpoint
            slots[start + sure[sequence] - 1] = targets[sequence]
        logit_rows = range(starts[-1]) if number > 1 else [starts[1] - 2, starts[1] - 1, starts[3] - 1]
        pages, tokens = tables.ravel().tolist(), rng.integers(0, 200, starts[-1]).tolist()
        yield Batch.of(
            tokens, positions, starts, pages, [0, 20, 40, 60], logit_rows, pages[::-1], sources, slots, replayed, drafts
        )
        sources, replayed = targets, [min(count, 2 - number % 2) for count in drafts]
        done += np.add(sure, replayed)
    yield Batch.of([5], [19], [0, 1], pages[:20], [0, 20], [0], pages[::-1][:20], [20], [30], [0], [0])


def _stateful(
    trial: Trial, state: State, function: Callable[..., Any], widths: Sequence[int], type: str = "auto"
) -> Results:
    run = trial.start([state], CacheSpec(type, 3)).compile(function, *(trial.normal(200, width) for width in widths))
    return map(run, _steps((70, 5, 33)))


def _attention(
    trial: Trial, type: str, heads: int, group: int, widths: tuple[int, int], window: int | None, is_last: bool
) -> Results:
    scales = floats(trial.rng.uniform(0.01, 2, heads)), floats(trial.rng.uniform(0.01, 2, heads))
    state, sinks = KVState(heads, *widths, window, *scales), floats(3 * trial.normal(heads * group)) if window else None

    def attend(ops: Any, batch: Batch, q: Any, k: Any, v: Any) -> Any:
        return ops.attention(ops.take_logit_rows(q, batch) if is_last else q, k, v, state, batch, 0.2, sinks)

    return _stateful(trial, state, attend, [heads * group * widths[0], heads * widths[0], heads * widths[1]], type)


def _conv(trial: Trial, channels: int, taps: int) -> Results:
    conv = Conv(floats(trial.normal(channels, taps)))
    return _stateful(trial, conv, lambda ops, batch, x: ops.causal_conv(x, conv, batch), [channels])


def _delta_rule(trial: Trial, key_width: int, value_width: int, tiled: bool) -> Results:
    rates, biases = floats(trial.rng.random(4)), floats(trial.normal(4) - 2)
    rule = DeltaRule(
        num_key_heads=2, key_width=key_width, value_width=value_width, rates=rates, rate_biases=biases, tiled=tiled
    )
    widths = [2 * key_width, 2 * key_width, 4 * value_width, 4, 4]
    return _stateful(trial, rule, lambda ops, batch, *x: ops.delta_rule(*x, rule, batch), widths)


def _hidden(trial: Trial) -> Results:
    def save(ops: Any, batch: Batch, x: Any) -> Any:
        ops.save_hidden(x, state, batch)
        return x

    state = Hidden(300, 2)
    saving = trial.start([state], CacheSpec(max_drafts=3, num_hidden_rows=40)).compile(save, trial.normal(33, 300))
    loading = trial.compile(lambda ops, batch: ops.load_hidden(state, batch, 2))
    saving(Batch.of(range(33), range(33), [0, 33], [7, 3], [0, 2], hidden_targets=range(39, 6, -1)))
    yield loading(Batch.of([0] * 3, [32, 33, 34], [0, 3], [7, 3], [0, 2], hidden_sources=[-1, -1, 7]))


class _Mirror:
    """Peers whose answers show what they were asked."""

    def all_reduce(self, x: Any) -> Any:
        return 2 * x

    def all_gather(self, x: Any, widths: Sequence[int]) -> Any:
        return x.repeat(1, len(widths))

    def send(self, x: Any) -> None:
        self._sent = x

    def receive(self, batch: Batch, width: int) -> Any:
        return self._sent + 1

    def dispatch(self, x: Any, routing: Any, placement: Any) -> Any:
        return x.repeat(2, 1), routing.repeat(2, 1)

    def combine(self, results: Any, routing: Any, placement: Any) -> Any:
        return results[len(routing) :] * routing[:, 1:]


def _collectives(trial: Trial) -> Results:
    def exchange(ops: Any, batch: Batch, x: Any, routing: Any) -> Any:
        ops.send(ops.all_gather(ops.all_reduce(x), [5, 5]))
        return ops.combine(ops.dispatch(ops.receive(batch, 10), routing, None)[0], routing, None)

    yield trial.start(peers=_Mirror()).compile(exchange, trial.normal(3, 5), trial.normal(3, 2))(rows_batch(range(3)))


def _sample(trial: Trial) -> Results:
    kinds = [
        Draw(),
        Draw(1.0),
        Draw(0.7, top_p=0.8),
        Draw(1.5, top_k=5, num_logprobs=3),
        Draw(2.0, top_p=0.9, min_p=0.02, top_k=40),
        Draw(1.0, biases=[(3, 8.0)], repetition_penalty=2.0, repeated=range(4, 5000), penalties=[(3, 1.0)]),
        Draw(1.0, allowed=trial.rng.bytes(1128), num_logprobs=0),
        Draw(given_token=17, num_logprobs=2),
        Draw(allowed=bytes(1128)),
    ]
    draws = [draw._replace(key=int(trial.rng.integers(2**63)) * 2 + 1) for draw in kinds * 2]
    table = floats(2 * trial.normal(len(draws), 9000))
    forward = trial.start().backend.compile(lambda ops, batch: ops.embed(table, batch, 1.0))
    for token, logprobs in trial.backend.sample(forward(rows_batch(range(len(draws)))), draws):
        yield np.array([token, *([logprobs.rank, *logprobs.top_tokens] if logprobs else [])])[:, None]
        yield np.array([[logprobs.logprob, *logprobs.top_logprobs] if logprobs else [0]])


def _case(
    function: Callable[..., Results], tolerance: float, *arguments: Any
) -> tuple[Callable[[Trial], Results], float]:
    return lambda trial: function(trial, *arguments), tolerance


CASES = {
    **{f"embed-{name}": _case(_embed, _EXACT, name) for name in FORMATS},
    **{f"linear-{name}": _case(_linear, _NARROW, name) for name in FORMATS},
    "linear-odd-shapes": _case(_odd_linear, _NARROW),
    "rows": _case(_rows, _EXACT),
    "draft_logits": _case(_draft_logits, _NARROW),
    **{f"norm-rope-{width}": _case(_norm_and_rope, _EXACT, width) for width in (20, 256)},
    **{f"gated_mlp-{name}": _case(_mlp, _HALF, name) for name in ("silu", "gelu", "gelu_tanh")},
    "route": _case(_route, _EXACT),
    "experts": _case(_experts, 2 * _NARROW),  # rounded twice
    "attention-full": _case(_attention, _HALF, "auto", 2, 2, (64, 64), None, False),
    "attention-window-sinks": _case(_attention, _HALF, "auto", 1, 7, (48, 20), 41, False),
    "attention-logit-rows": _case(_attention, _HALF, "auto", 1, 4, (192, 128), None, True),
    "attention-fp8": _case(_attention, _HALF, "fp8", 2, 1, (10, 6), 9, False),
    "attention-int8": _case(_attention, _HALF, "int8", 2, 1, (32, 16), None, False),
    "causal_conv-2": _case(_conv, _EXACT, 25, 2),
    "causal_conv-4": _case(_conv, _EXACT, 300, 4),
    "delta_rule": _case(_delta_rule, _HALF, 128, 128, False),
    "delta_rule-tiled": _case(_delta_rule, _HALF, 24, 140, True),
    "hidden": _case(_hidden, _EXACT),
    "collectives": _case(_collectives, _EXACT),
    "sample": _case(_sample, _EXACT),
}
