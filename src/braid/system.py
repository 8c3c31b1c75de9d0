"""The cores and memory that this process may use, container limits included."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path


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


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores: a second thread on one core has no vector units of its own."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({"".join(_words(root / siblings.format(cpu))) or cpu for cpu in cpus})
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, max(1, int(quota[0]) // int(quota[1])))
    return cores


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


def format_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"
