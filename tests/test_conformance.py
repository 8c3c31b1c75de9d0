"""Braid's own backends, and a plug-in, under the suite that other packages use."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny

from braid import LLM, BraidError, conformance
from braid.backends.reference.ops import ReferenceOps
from braid.conformance.cases import CASES
from braid.conformance.trial import Trial
from braid.ops import Ops


@pytest.mark.parametrize("case", conformance.CASES)
def test_native(case, isa):
    conformance.check("native", case)


@pytest.mark.parametrize("case", conformance.CASES)
def test_triton(case):
    pytest.importorskip("triton")
    conformance.check("triton", case)


def test_the_cases_use_every_op(monkeypatch):
    names, used = {name for name in dir(Ops) if not name.startswith("_")}, set()
    for name in names:
        op = getattr(ReferenceOps, name)
        monkeypatch.setattr(
            ReferenceOps, name, lambda *given, name=name, op=op: used.add(name) or op(*given), raising=False
        )
    for name, case in CASES.items():
        if not name.startswith(("embed-", "linear-")):
            list(case.run(Trial("reference")))
    assert used == names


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
    (model, folder), tokens = saved("qwen3-next"), tiny.random_tokens(20)
    got = tiny.logprobs_of(LLM(folder, backend="example"), tokens)
    assert np.max(tiny.errors(got, tiny.logits_of(model, tokens))) < 1e-4
    with pytest.raises(BraidError, match="the choices are auto, native, reference, triton, example"):
        LLM(folder, backend="exemple")

    monkeypatch.setattr("braid_example.ExampleOps.norm", lambda self, x, norm: 1.001 * ReferenceOps.norm(self, x, norm))
    with pytest.raises(AssertionError, match=r"off by 0\.001"):
        conformance.check("example", "norm-rope-20")
