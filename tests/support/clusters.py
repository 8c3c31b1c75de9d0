"""Ranks for tests. Run as a program, this is a Ray cluster of two nodes on loopback, until its input closes."""

import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import torch.distributed

from braid.runtime.ranks.group import Ranks
from braid.runtime.ranks.rank import LaunchInfo, Rank


class Threads(Ranks):
    """With real collectives. A process takes seconds to import PyTorch, which would be too slow for every model."""

    def __init__(self, count):
        super().__init__()
        store = torch.distributed.HashStore()
        self.launches = [
            LaunchInfo(
                rank=rank,
                host="local",
                local_rank=0,
                local_size=1,
                gpu=0,
                address="127.0.0.1",
                open_store=lambda: store,
            )
            for rank in range(count)
        ]
        self.ranks, self.threads = [Rank() for _ in range(count)], [ThreadPoolExecutor(1) for _ in range(count)]

    def _post(self, rank, call):
        def run():
            try:
                future.set_result(call.run_on(self.ranks[rank]))
            except Exception as error:
                self._fail_call(rank, error)

        future = Future()
        self.threads[rank].submit(run)
        return future

    def _end(self):
        """A rank that is gone closes its connections, which frees those that wait for it."""
        for rank, thread in zip(self.ranks, self.threads, strict=True):
            thread.submit(vars(rank).clear)
            thread.shutdown(wait=False)


def descendants(pid=None, named=""):
    """Those that live, and whose names begin so. Any may end while it is looked at."""
    found = []
    for each in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [each] * (each.status() != psutil.STATUS_ZOMBIE and each.name().startswith(named))
    return found


def addresses(processes):
    """At either end of their sockets, with IPv6's loopback as IPv4's."""
    ends = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            ends += [end for each in process.net_connections() for end in (each.laddr, each.raddr) if end]
    return {"127.0.0.1" if end.ip == "::1" else end.ip.removeprefix("::ffff:") for end in ends}


@contextmanager
def ray_cluster():
    with subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield process.stdout.readline().strip(), process.pid


def _main():
    from ray.cluster_utils import Cluster

    from braid.runtime.ranks.ray_actors import loopback_only

    with loopback_only():
        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1", resources={"TPU": 0})
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    _main()
