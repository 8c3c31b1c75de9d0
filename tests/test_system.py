"""Defaults fit the machine."""

import pytest

from braid import LLM, BraidError, system

GIB = 2**30


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/cpu.max": "350000 100000",
            "sys/fs/cgroup/pod/memory.max": 3 * GIB,
            "sys/fs/cgroup/pod/memory.stat": f"anon {GIB}\nfile {GIB}",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 300000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 3 * GIB,
            "sys/fs/cgroup/memory/memory.stat": f"cache 5\ntotal_rss {GIB}",
        },
    ],
)
def test_container_limits(files, tmp_path, monkeypatch):
    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    write(
        {
            f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}"
            for cpu in range(16)
        }
    )
    write({"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {8 * GIB // 1024} kB"})
    assert (system.usable_cores(tmp_path), system.available_memory(tmp_path)) == (8, 8 * GIB)
    write(files)
    assert (system.usable_cores(tmp_path), system.available_memory(tmp_path)) == (3, 2 * GIB)


def test_a_small_cache_shortens_the_context_and_says_so(folder, caplog):
    llm = LLM(folder, kv_cache_memory_bytes=4 * 8192)
    assert "max_model_len is 128" in caplog.text
    with pytest.raises(BraidError, match="is 128 tokens"):
        llm.generate("a" * 128)


def test_a_model_that_cannot_fit_is_refused_with_the_figure(folder, monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: 2**17)
    with pytest.raises(BraidError, match=r"needs .* MiB of memory, but only 128 KiB"):
        LLM(folder)
