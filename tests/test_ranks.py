"""Ranks as real processes: started by Braid, or by Ray."""

import json
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import tiny
from clusters import addresses, descendants, ray_cluster
from internals import ranks_of
from servers import serving

from braid import LLM, SamplingParams

TOKENS = tiny.random_tokens(40)
GREEDY = {"model": "tiny", "prompt": "Hello", "temperature": 0, "max_tokens": 20, "ignore_eos": True}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def are_gone(processes):
    try:
        return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)
    except psutil.NoSuchProcess:  # just now, so look again
        return False


def alone(folder):
    return (
        LLM(folder).generate("Hello", SamplingParams(temperature=0, max_tokens=20, ignore_eos=True))[0].outputs[0].text
    )


def test_processes_give_one_ranks_logits_and_leave_nothing(saved):
    model, folder = saved("qwen3-next")
    with LLM(folder, backend="reference", tensor_parallel_size=2, pipeline_parallel_size=2) as llm:
        assert tiny.errors(tiny.logprobs_of(llm, TOKENS), tiny.logits_of(model, TOKENS)).max() < 1e-4
        ranks = [psutil.Process(each.pid) for each in ranks_of(llm).processes]
        assert len(ranks) == 4 and addresses(ranks) == {"127.0.0.1"}
    assert not any(rank.is_running() for rank in ranks)


@pytest.mark.parametrize("backend", ["mp", "ray"])
def test_a_program_needs_no_guard_and_its_death_ends_the_ranks(folder, tmp_path, backend, monkeypatch):
    program = f"""
        import json, sys
        from braid import LLM, SamplingParams
        llm = LLM({folder.name!r}, pipeline_parallel_size=2, distributed_executor_backend={backend!r})
        (result,) = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=20, ignore_eos=True))
        print(json.dumps(result.outputs[0].text), flush=True)
        sys.stdin.read()
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    monkeypatch.setenv("RAY_ADDRESS", "local")  # whatever else runs on this machine
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "program.py"], cwd=folder.parent, **pipes) as process:
        assert json.loads(process.stdout.readline()) == alone(folder)
        started = descendants(process.pid)
        assert len(started) >= 2 and addresses([psutil.Process(process.pid), *started]) == {"127.0.0.1"}
        agents = descendants(process.pid, ("ray::Dashboard", "ray::RuntimeEnv"))
        process.kill()
    wait_until(lambda: are_gone(set(started) - set(agents)))
    for agent in agents:  # which would try for a minute to report that Ray has died
        with suppress(psutil.NoSuchProcess):
            agent.kill()


def check_death(server, ranks):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.call, "/v1/completions", GREEDY | {"max_tokens": 900, "presence_penalty": 2})
        server.wait_for(num_requests_running=1)
        ranks[-1].kill()
        status, _, body = running.result(30)
    assert status >= 500 and "so all ranks were stopped" in body["error"]["message"]
    status, _, body = server.call("/health")
    assert status == 503 and "rank" in body["error"]["message"]
    assert server.call("/v1/completions", GREEDY)[0] == 503
    wait_until(lambda: are_gone(ranks))


def test_a_server_balances_experts_and_reports_a_dead_rank(saved):
    folder, flags = saved("mimo")[1], ["--data-parallel-size", 2, "--enable-expert-parallel", "--enable-eplb"]
    with serving(folder, *flags, "--eplb-config", '{"num_redundant_experts": 2, "step_interval": 5}') as server:
        assert server.call("/v1/completions", GREEDY)[2]["choices"][0]["text"] == alone(folder)
        (first, _), text = server.call("/expert_load")[2]["layers"], server.call("/metrics")[2]
        assert sum(first["expert_tokens"]) == 3 * (5 + 19) and server.metrics()["expert_moves_total"] > 0
        assert f'expert_tokens_total{{expert="3",layer="1",model_name="tiny"}} {first["expert_tokens"][3]}.0' in text
        check_death(server, descendants(server.process.pid))


def test_an_idle_engine_notices_a_dead_rank(folder):
    with LLM(folder, data_parallel_size=2) as llm:
        first, second = ranks_of(llm).processes
        first.kill()
        wait_until(lambda: second.poll() is not None)
        with pytest.raises(RuntimeError, match=rf"rank 0 \(process {first.pid}\) was killed by SIGKILL"):
            llm.generate("Hello")


def test_a_ray_cluster_of_two_nodes_serves(saved, monkeypatch):
    folder = saved("mimo")[1]
    with ray_cluster() as (address, pid):
        monkeypatch.setenv("RAY_ADDRESS", address)
        with serving(folder, "--tensor-parallel-size", 2, "--distributed-executor-backend", "ray") as server:
            assert server.call("/v1/completions", GREEDY)[2]["choices"][0]["text"] == alone(folder)
            ranks = descendants(pid, "ray::_Actor")
            assert len({rank.ppid() for rank in ranks}) == len(ranks) == 2
            assert addresses([psutil.Process(server.process.pid), *descendants(pid)]) == {"127.0.0.1"}
            check_death(server, ranks)
