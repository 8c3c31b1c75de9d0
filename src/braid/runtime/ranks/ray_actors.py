"""Ranks as the actors of a Ray cluster."""

import ipaddress
import logging
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants, services
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from braid.errors import BraidError, EngineError
from braid.ops.sharding import divide
from braid.runtime.ranks.collectives import dist
from braid.runtime.ranks.group import Call, Ranks, set_up_logging
from braid.runtime.ranks.rank import LaunchInfo, Rank

logger = logging.getLogger("braid")

_POLL_SECONDS = 1.0
_GRACE_SECONDS = 0.5  # for the death of a rank to be noticed before the errors that it causes in the others
_SILENCE_SECONDS = 20.0  # after which a rank counts as dead, though its host has closed no connection


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray's processes then bind to 127.0.0.1 and contact nothing. Its API server asks cloud providers' metadata
    addresses even with the dashboard and the usage statistics off, and has no switch, so it is not started."""
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, variables),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server", lambda self, **_: setattr(self, "_webui_url", "")),
    ):
        yield


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _Cluster:
    """This process's connection, which lasts while any engine uses it. One that the user made is left alone."""

    def __init__(self) -> None:
        self._lock, self._num_users, self._is_ours = threading.Lock(), 0, False

    def join(self) -> None:
        with self._lock:
            if not ray.is_initialized():
                connected = Future[None]()
                threading.Thread(target=self._stay_connected, args=(connected,), name="braid-ray", daemon=True).start()
                connected.result()
                self._is_ours = True
            self._num_users += 1

    def _stay_connected(self, connected: Future[None]) -> None:
        """Here Ray cannot take the program's signals over. Its processes die with the thread that started them."""
        self._left = left = threading.Event()
        try:
            with patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True):
                self._connect(os.environ.get("RAY_ADDRESS") or services.find_bootstrap_address(None))
        except Exception as error:
            return connected.set_exception(error)
        connected.set_result(None)
        left.wait()

    def _connect(self, address: str | None) -> None:
        init = partial(ray.init, logging_level=logging.ERROR)
        try:
            if address in (None, "local"):
                with loopback_only():  # the search for a TPU's type would ask a metadata address too
                    init("local", include_dashboard=False, object_store_memory=2**28, resources={"TPU": 0})
            elif _is_loopback(address):
                with loopback_only():
                    init(address)
            else:
                init(address)
        except ConnectionError as error:
            raise BraidError(f"cannot join the Ray cluster at {address}: {error}") from None

    def leave(self) -> None:
        with self._lock:
            self._num_users -= 1
            if self._is_ours and not self._num_users:
                self._is_ours = False
                ray.shutdown()
                self._left.set()


_cluster = _Cluster()


class _Actor:
    """Calls take turns. Pings and the store have threads of their own."""

    def __init__(self, rank: int, level: int) -> None:
        set_up_logging(rank, level)
        self._rank = Rank()
        self._values: dict[str, bytes] = {}

    def call(self, call: Call) -> Any:
        try:
            return call.run_on(self._rank)
        except BraidError as error:
            return BraidError(str(error))

    @ray.method(concurrency_group="aside")
    def exchange(self, values: dict[str, bytes]) -> dict[str, bytes]:
        self._values |= values
        return self._values


class _Store(dist.Store):  # type: ignore[misc]
    """Kept by the first rank's actor. PyTorch's own would open a port to every network."""

    def __init__(self, actor: Any) -> None:
        super().__init__()
        self._actor = actor

    def set(self, key: str, value: Any) -> None:
        ray.get(self._actor.exchange.remote({key: value}))

    def get(self, key: str) -> bytes:
        while key not in (values := ray.get(self._actor.exchange.remote({}))):
            time.sleep(0.02)
        return bytes(values[key])

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)


def _choose_nodes(count: int, wants_gpus: bool) -> list[dict[str, Any]]:
    """For each rank. Neighbours, which talk most, share a node. GPUs fill a node first; processors spread out."""
    resource, here = "GPU" if wants_gpus else "CPU", ray.get_runtime_context().get_node_id()
    nodes = [each for each in ray.nodes() if each["Alive"] and each["Resources"].get(resource)]
    nodes.sort(key=lambda each: (each["NodeID"] != here, each["NodeManagerAddress"]))
    if wants_gpus:
        places = [each for each in nodes for _ in range(int(each["Resources"]["GPU"]))][:count]
    else:
        places = [each for each, part in zip(nodes, divide(count, len(nodes) or 1), strict=False) for _ in part]
    if len(places) < count:
        raise BraidError(f"the layout has {count} ranks, but the Ray cluster has {len(places)} {resource}s")
    return places


class RayActors(Ranks):
    def __init__(self, count: int, wants_gpus: bool) -> None:
        super().__init__()
        self._actors: list[Any] = []
        _cluster.join()
        try:
            nodes = _choose_nodes(count, wants_gpus)
            hosts = [each["NodeManagerHostname"] for each in nodes]
            self._addresses = [each["NodeManagerAddress"] for each in nodes]
            options: dict[str, Any] = {"num_cpus": 0, "num_gpus": int(wants_gpus), "concurrency_groups": {"aside": 1}}
            actor: Any = ray.remote(**options)(_Actor)
            for rank, each in enumerate(nodes):
                strategy = NodeAffinitySchedulingStrategy(each["NodeID"], soft=False)
                self._actors.append(
                    actor.options(scheduling_strategy=strategy).remote(rank, logger.getEffectiveLevel())
                )
            store = partial(_Store, self._actors[0])
            self.launches = [
                LaunchInfo(
                    rank=rank,
                    host=host,
                    local_rank=hosts[:rank].count(host),
                    local_size=hosts.count(host),
                    gpu=0,
                    address=self._addresses[rank],
                    open_store=store,
                )
                for rank, host in enumerate(hosts)
            ]
            logger.info("%d ranks on %d Ray nodes", count, len({each["NodeID"] for each in nodes}))
            for rank in range(count):
                threading.Thread(target=self._watch, args=(rank,), name=f"braid-rank-{rank}", daemon=True).start()
        except BaseException:
            self.close()
            raise

    def _post(self, rank: int, call: Call) -> Future[Any]:
        future = Future[Any]()

        def finish(remote: Future[Any]) -> None:
            if isinstance(result := remote.exception() or remote.result(), Exception):
                threading.Thread(target=self._explain, args=(rank, result), daemon=True).start()  # off Ray's thread
            else:
                future.set_result(result)

        with self._ending:
            if not self.failure:
                self._actors[rank].call.remote(call).future().add_done_callback(finish)
        return future

    def _explain(self, rank: int, error: Exception) -> None:
        if isinstance(error, ray.exceptions.RayActorError | TimeoutError):
            cause = "does not answer" if isinstance(error, TimeoutError) else "has died"
            return self._fail(
                EngineError(f"rank {rank} (on {self._addresses[rank]}) {cause}, so all ranks were stopped")
            )
        time.sleep(_GRACE_SECONDS)
        self._fail_call(rank, getattr(error, "cause", None) or error)

    def _watch(self, rank: int) -> None:
        patience = None  # it may take long to start
        while True:
            with self._ending:
                if self.failure:
                    return
                ping = self._actors[rank].exchange.remote({}).future()
            try:
                ping.result(patience)
            except Exception as error:
                return self._explain(rank, error)
            patience = _SILENCE_SECONDS
            time.sleep(_POLL_SECONDS)

    def _end(self) -> None:
        if ray.is_initialized():
            for actor in self._actors:
                ray.kill(actor)
        _cluster.leave()
