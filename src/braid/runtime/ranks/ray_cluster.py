"""This process's connection to a Ray cluster, which it starts on loopback if there is none to join."""

import ipaddress
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import node, ray_constants, services

from braid.errors import BraidError

_OBJECT_STORE_BYTES = 2**28  # of a cluster that is started here; only calls and their results pass through it


@contextmanager
def _replaced_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute for a while. It raises if there is none, so that a Ray which lacks it is never started."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _environment_with(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for a while. Afterwards it also undoes whatever else was changed meanwhile."""
    original = dict(os.environ)
    try:
        os.environ.update(variables)
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


def _skip_api_server(ray_node: Any, **_options: Any) -> None:
    """Stands in for `Node.start_api_server`, and sets the one attribute of its making that Ray reads later."""
    ray_node._webui_url = ""


@contextmanager
def loopback_only() -> Iterator[None]:
    """Makes the Ray processes that start within it bind to 127.0.0.1 and contact nothing else.

    Ray's API server asks cloud providers' metadata addresses even with the dashboard and the usage statistics off. It
    has no switch, so it is kept from starting.
    """
    with (
        _environment_with({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}),
        _replaced_attribute(ray_constants, "ENABLE_RAY_CLUSTER", value=False),
        _replaced_attribute(node.Node, "start_api_server", value=_skip_api_server),
    ):
        yield


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _connect(address: str | None) -> None:
    """Joins the cluster at this address, or starts one if it is None or "local"."""
    try:
        if address is None or address == "local":
            with loopback_only():
                ray.init(
                    "local",
                    logging_level=logging.ERROR,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    resources={"TPU": 0},  # the search for a TPU's type would ask a metadata address too
                )
        elif _is_loopback(address):
            with loopback_only():
                ray.init(address, logging_level=logging.ERROR)
        else:
            ray.init(address, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise BraidError(f"cannot join the Ray cluster at {address}: {error}") from None


def _stay_connected(connected: Future[None], disconnected: threading.Event) -> None:
    """Connects on a thread of its own, and keeps that thread alive until the connection is closed.

    Off the main thread, Ray cannot take the program's signals over. Its processes die with the thread that started
    them.
    """
    try:
        with _replaced_attribute(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", value=True):
            _connect(os.environ.get("RAY_ADDRESS") or services.find_bootstrap_address(None))
    except Exception as error:
        connected.set_exception(error)
        return
    connected.set_result(None)
    disconnected.wait()


class _SharedConnection:
    """A connection to Ray that lasts while any engine uses it. One that the user made is left alone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_users = 0
        self._disconnected: threading.Event | None = None  # None unless the connection was made here

    def join(self) -> None:
        """Counts one more user, and connects if Ray is not connected."""
        with self._lock:
            if not ray.is_initialized():
                connected: Future[None] = Future()
                disconnected = threading.Event()
                arguments = (connected, disconnected)
                threading.Thread(target=_stay_connected, args=arguments, name="braid-ray", daemon=True).start()
                connected.result()
                self._disconnected = disconnected
            self._num_users += 1

    def leave(self) -> None:
        """Counts one user fewer, and disconnects after the last if the connection was made here."""
        with self._lock:
            self._num_users -= 1
            if self._num_users == 0 and self._disconnected is not None:
                disconnected = self._disconnected
                self._disconnected = None
                ray.shutdown()
                disconnected.set()


connection = _SharedConnection()  # Ray allows a process only one
