"""The cores and memory that this process may use, container limits included."""

import os
import resource
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _count(path: Path, key: str) -> int | None:
    words = _words(path)
    return int(words[words.index(key) + 1]) if key in words else None


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in either version of the hierarchy."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controller in controllers.split(",") or not controllers:
            inner = Path(group.lstrip("/"))
            for each in (inner, *inner.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / each


def _usable_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _core_of(root: Path, cpu: int) -> str | int:
    return "".join(_words(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or cpu


def _num_cores(root: Path, cpus: Iterable[int]) -> int:
    return len({_core_of(root, cpu) for cpu in cpus})


def numa_nodes(root: Path = Path("/")) -> dict[int, list[int]]:
    """The usable processors of each node that has any."""
    nodes: dict[int, list[int]] = {}
    for cpu in sorted(_usable_cpus()):
        for link in (root / f"sys/devices/system/cpu/cpu{cpu}").glob("node[0-9]*"):
            nodes.setdefault(int(link.name.removeprefix("node")), []).append(cpu)
    return nodes


class Placement(NamedTuple):
    cpus: list[list[int]]  # where each thread may run
    nodes: list[int]  # over which weights are spread


def place_threads(num_threads: int, root: Path = Path("/")) -> Placement:
    """Threads that fit one node are left to the system. More are bound to the nodes in proportion to their cores, with
    neighbours together, since they take over each other's work."""
    nodes = numa_nodes(root)
    sizes = {node: _num_cores(root, cpus) for node, cpus in nodes.items()}
    if len(nodes) < 2 or num_threads <= min(sizes.values()):
        return Placement([], [])
    cores = [node for node, size in sizes.items() for _ in range(size)]
    return Placement([nodes[cores[thread * len(cores) // num_threads]] for thread in range(num_threads)], list(nodes))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores: a second thread on one core has no vector units of its own."""
    cores = _num_cores(root, _usable_cpus())
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, max(1, int(quota[0]) // int(quota[1])))
    return cores


def take_share(index: int, count: int, root: Path = Path("/")) -> int:
    """The cores of one of several equal processes. It is bound to them, node by node, if each can have its own: the
    system would put processes that wake each other on one core. Under a quota it is left where it is."""
    cores: dict[str | int, list[int]] = {}
    for cpu in [cpu for cpus in numa_nodes(root).values() for cpu in cpus] or sorted(_usable_cpus()):
        cores.setdefault(_core_of(root, cpu), []).append(cpu)
    share = (num_usable := usable_cores(root)) // count
    if share and num_usable == len(cores) and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [cpu for core in list(cores.values())[index * share :][:share] for cpu in core])
    return max(share, 1)


def available_memory(root: Path = Path("/")) -> int:
    """Bytes. File pages that the kernel can drop count as available."""
    kibibytes = _count(root / "proc/meminfo", "MemAvailable:")
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if kibibytes is None else kibibytes * 1024
    for group in _cgroups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            stat = group / "memory.stat"
            available = min(available, int(limit[0]) - (_count(stat, "anon") or _count(stat, "total_rss") or 0))
    data_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if data_limit != resource.RLIM_INFINITY:
        available = min(available, data_limit - 1024 * (_count(root / "proc/self/status", "VmData:") or 0))
    return max(available, 0)


class Memory(NamedTuple):
    name: str  # on one host, ranks with the same name share it
    available: int
    is_device: bool = False


def host_memory() -> Memory:
    return Memory("host", available_memory())


def format_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"
