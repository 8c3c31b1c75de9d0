"""Backends from other packages: the example, one as the first release allowed, and fields that an override lacks."""

import inspect
import shutil
import subprocess
import sys
import typing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

from braid import LLM, BraidError, SamplingParams, backends, conformance, plugins
from braid.conformance.trial import Trial, rows_batch
from braid.conformance.weights import floats
from braid.core.stack import Stack
from braid.plugins import Draw, Experts, KVState, Linear, Mlp, Norm, ReferenceBackend, ReferenceOps, Router, supports


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(Path(__file__).parents[1] / "examples/plugin", folder / "source")
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, folder / "source"], check=True)
    return folder / "site"


def test_a_plugin_conforms_and_runs_a_model(plugin, saved, monkeypatch):
    monkeypatch.syspath_prepend(plugin)
    conformance.check("example", "norm-rope-20")
    model, folder = saved("qwen3-next")
    tokens = tiny.random_tokens(20)
    got = tiny.logprobs_of(LLM(folder, backend="example"), tokens)
    assert np.max(tiny.errors(got, tiny.logits_of(model, tokens))) < 1e-4
    with pytest.raises(BraidError, match="the choices are auto, native, reference, triton, example"):
        LLM(folder, backend="exemple")

    monkeypatch.setattr("braid_example.ExampleOps.norm", lambda self, x, norm: 1.001 * ReferenceOps.norm(self, x, norm))
    with pytest.raises(AssertionError, match=r"off by 0\.001"):
        conformance.check("example", "norm-rope-20")


@pytest.fixture
def register(monkeypatch):
    """register(ops_type) makes a backend with these ops, and returns its name."""

    def add(ops_type, **members):
        backend_type = type("TestBackend", (ReferenceBackend,), {"ops_type": ops_type, **members})
        monkeypatch.setattr(sys.modules[__name__], "registered", backend_type, raising=False)
        monkeypatch.setitem(backends._BUILT_IN, "test", f"{__name__}:registered")
        return "test"

    return add


class FirstReleaseOps(ReferenceOps):
    """Knows what the first release had: it tells rows by their number, and turns tokens by their cache positions."""

    def rope(self, x, rope, batch, norm=None):
        x = self.norm(x, norm) if norm else x
        positions = batch.positions if len(x) == len(batch.token_ids) else batch.positions[batch.logit_rows]
        angles = torch.tensor(positions[:, None, None].astype(np.float32) * rope.frequencies)
        turns = rope.amplitude * torch.polar(torch.ones_like(angles), angles)
        num_pairs = len(rope.frequencies)
        first, second, rest = x.unflatten(1, (-1, rope.head_width)).tensor_split([num_pairs, 2 * num_pairs], dim=-1)
        turned = torch.complex(first, second) * turns
        return torch.cat([turned.real, turned.imag, rest], dim=-1).flatten(1)

    def attention(self, q, k, v, state, batch, scale, sinks=None):
        return super().attention(q, k, v, state, batch, scale, sinks)

    def embed(self, table, batch, scale, first_token=None):
        assert (batch.token_ids >= 0).all()
        return super().embed(table, batch, scale, first_token)

    def experts(self, x, routing, experts):
        assert list(experts.mlps) == list(experts.mlps)  # it may keep its own layout of each, by identity
        numbers, weights = routing.chunk(2, dim=1)
        results = [
            self.gated_mlp(x, mlp) * (weights * (numbers == n)).sum(1, True) for n, mlp in enumerate(experts.mlps)
        ]
        return sum(results)


@pytest.mark.parametrize("name", ["mimo", "qwen3-next", "glm-4.5"])
def test_overrides_from_the_first_release_run_models_without_falling_back(register, saved, name, caplog):
    model, folder = saved(name)
    tokens = tiny.random_tokens(50)
    with LLM(folder, backend=register(FirstReleaseOps), max_num_batched_tokens=17) as llm:
        assert tiny.errors(tiny.logprobs_of(llm, tokens), tiny.logits_of(model, tokens)).max() < 1e-4
        by_ids, by_rows = llm.generate(
            [tiny.as_prompt(tokens), {"prompt_embeds": model.get_input_embeddings().weight[tokens]}],
            SamplingParams(temperature=0),
        )
    assert by_rows.outputs[0].token_ids == by_ids.outputs[0].token_ids
    assert "does not declare" not in caplog.text


def test_an_override_that_lacks_rope_positions_is_passed_over(register, caplog):
    conformance.check(register(FirstReleaseOps), "rope-positions")
    assert caplog.text.count("FirstReleaseOps.rope does not declare support for Batch.rope_positions") == 1


def test_an_override_that_declares_a_feature_is_believed(register):
    class Boastful(ReferenceOps):
        @supports("Batch.rope_positions")
        def rope(self, x, rope, batch, norm=None):
            return FirstReleaseOps.rope.__wrapped__(self, x, rope, batch, norm)

    with pytest.raises(AssertionError, match="is off by"):
        conformance.check(register(Boastful), "rope-positions")


@dataclass(frozen=True, eq=False)
class LaterLinear(Linear):
    """Stands for `Linear` in a later release."""

    cap: float = 0.0


@dataclass(frozen=True, eq=False)
class LaterKVState(KVState):
    softcap: float | None = None


class Zeros:
    """A mixin whose overrides show that they ran."""

    def linear(self, x, *layers):
        return [x.new_zeros(len(x), layer.weight.num_rows) for layer in layers]

    def experts(self, x, routing, experts):
        return torch.zeros_like(x)

    def gated_mlp(self, x, mlp):
        return torch.zeros_like(x)

    def attention(self, q, k, v, state, batch, scale, sinks=None):
        return torch.zeros_like(q)

    def norm(self, x, norm):
        return torch.zeros_like(x)


class ZeroOps(Zeros, ReferenceOps):
    pass


@pytest.mark.parametrize(("cap", "falls_back"), [(0.0, False), (30.0, True)])
def test_a_later_field_counts_only_where_it_is_used(register, caplog, cap, falls_back):
    layer = LaterLinear(floats(np.eye(4)), cap=cap)
    result = Trial(register(ZeroOps)).run(lambda ops, batch, x: ops.linear(x, layer)[0], np.ones((2, 4)))
    assert result.any() == falls_back
    assert ("ZeroOps.linear does not declare support for Linear.cap" in caplog.text) == falls_back


def test_a_later_field_or_choice_is_found_inside_experts(register, caplog):
    plain = Linear(floats(np.eye(4)))
    mlps = [Mlp(plain, plain, plain, "sigmoid"), Mlp(plain, plain, LaterLinear(plain.weight, cap=1.0))]
    experts = Experts(Stack.of(mlps))

    def mix(ops, batch, x, logits):
        return ops.experts(x, ops.route(logits, Router(1, renormalize=True)), experts)

    Trial(register(ZeroOps)).run(mix, np.ones((2, 4)), np.eye(2))
    assert "ZeroOps.experts does not declare support for Linear.cap, Mlp.activation=sigmoid" in caplog.text


def test_a_later_field_of_a_state_falls_back_only_on_the_reference_cache(register):
    state = LaterKVState(1, 4, 4, softcap=50.0)

    def attend(name):
        trial = Trial(name).start([state])
        run = trial.compile(lambda ops, batch, x: ops.attention(x, x, x, state, batch, 1.0), np.ones((2, 4)))
        return run(rows_batch([0, 1]))

    np.testing.assert_allclose(attend(register(ZeroOps)), 1)
    with pytest.raises(BraidError, match=r"ZeroOps\.attention does not declare support for KVState\.softcap"):
        attend(register(ZeroOps, allocate=lambda self, states, counts: None))


def test_a_later_field_of_a_draw_is_not_ignored(register, caplog):
    class LaterDraw(Draw):
        _fields = (*Draw._fields, "typical_p")
        typical_p = 0.5

    trial = Trial(register(ReferenceOps, sample=lambda self, logits, draws: "override")).start()
    logits = torch.tensor([[0.0, 1.0]])
    assert trial.backend.sample(logits, [Draw()]) == "override"
    assert trial.backend.sample(logits, [LaterDraw()])[0].token == 1
    assert "sample does not declare support for Draw.typical_p" in caplog.text


def test_the_types_that_overrides_take_are_exported():
    def classes_in(annotation):
        origin = typing.get_origin(annotation) or annotation
        found = {origin} if inspect.isclass(origin) else set()
        arguments = annotation if isinstance(annotation, list) else typing.get_args(annotation)
        return found.union(*map(classes_in, arguments))

    needed = set()
    for base in (ReferenceOps, ReferenceBackend):
        for name, method in inspect.getmembers(base, inspect.isfunction):
            if name == "__init__" or not name.startswith("_"):
                needed = needed.union(*map(classes_in, typing.get_type_hints(method).values()))
    own = {kind.__name__ for kind in needed if kind.__module__.startswith("braid.")}
    assert Norm.__name__ in own
    # A plug-in sees these two as the `Sequence` and the `ReferenceOps` that they are.
    assert own - set(plugins.__all__) == {"Stack", "Ops"}
