"""A layer's experts are a few objects, however many they are, and may differ in format."""

import gc
import json

import numpy as np
import pytest
import tiny
import transformers
from internals import engine_of
from many_experts import count_kept
from packers import edit

from braid import LLM
from braid.config.options import Options
from braid.core.stack import Stack
from braid.models import open_checkpoint
from braid.runtime.plan import Plan


def test_describing_qwen3_next_80b_keeps_few_objects(tmp_path):
    """transformers' defaults are that model's: 48 layers of 512 experts."""
    (tmp_path / "config.json").write_text(json.dumps(transformers.Qwen3NextConfig().to_dict()))

    def describe():
        plan = Plan(open_checkpoint(tmp_path, allow_bare=True), Options())
        return plan, plan.share.memory_needs(plan.backend)

    describe()  # so that imports and caches do not count
    (plan, needs), num_objects = count_kept(describe)
    assert num_objects < 50_000
    assert plan.share.checkpoint.weights.num_parameters() == pytest.approx(79.67e9, rel=1e-3)
    assert needs.weight_bytes == pytest.approx(2 * 79.67e9, rel=1e-3)


def test_a_loaded_model_keeps_no_object_for_each_expert(tmp_path):
    def count_loaded(num_experts):
        folder = tiny.save(tiny.build("qwen3-moe", num_experts=num_experts), tmp_path / str(num_experts))
        LLM(folder).close()
        gc.collect()
        return count_kept(lambda: LLM(folder))[1]

    assert count_loaded(206) - count_loaded(6) < 400  # the two sparse layers have 1,200 more matrices


@pytest.mark.parametrize("options", [{}, {"mmap_experts": True}, {"backend": "reference"}])
def test_experts_of_one_layer_may_have_different_formats(saved, tmp_path, options):
    def widen_some(tensors, config):
        for name in ("1.mlp.experts.0.gate_proj", "1.mlp.experts.3.down_proj", "2.mlp.experts.5.up_proj"):
            tensors[f"model.layers.{name}.weight"] = tensors[f"model.layers.{name}.weight"].float()

    model, uniform = saved("qwen3-moe")
    mixed = edit(tiny.save(model, tmp_path), widen_some)
    tokens = tiny.random_tokens(40)
    with LLM(mixed, **options) as llm:
        np.testing.assert_allclose(
            tiny.logprobs_of(llm, tokens), tiny.logprobs_of(LLM(uniform, **options), tokens), atol=1e-5
        )
        loaded_bytes = engine_of(llm).executor.backend.loaded_bytes()

    if not options:
        sizes = []
        for folder in (uniform, mixed):
            plan = Plan(open_checkpoint(folder), Options())
            sizes.append(plan.share.memory_needs(plan.backend).weight_bytes)
        assert sizes[1] - sizes[0] == 3 * 2 * 32 * 64
        assert loaded_bytes == pytest.approx(sizes[1], rel=0.01)


def test_a_stack_makes_items_on_demand_and_keeps_those_that_are_indexed():
    made = []

    def make(number):
        made.append(number)
        return [number]

    stack = Stack(make, kinds=[0, 1, 0, 0]).appended([9])
    selection = stack.select([3, 1, 3, 4])
    assert made == []
    assert selection[0] is selection[2] is stack[3]
    assert made == [3]
    assert list(selection) == [[3], [1], [3], [9]]
    assert stack.make(3) is not stack[3]
    assert sorted(count for _, count in stack.census()) == [1, 1, 3]
    assert [count for _, count in selection.census()] == [1, 1, 1]
