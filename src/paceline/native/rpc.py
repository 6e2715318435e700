"""Connections to ggml's RPC workers.

ggml waits for a worker without a time limit, and aborts if one goes away, so each is greeted from
Python first. Their devices never enter ggml's registry, where every later load would find them.
"""

import os
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_char_p, c_size_t, c_uint32, c_void_p
from typing import Any

import psutil

from paceline.errors import WorkerError
from paceline.native.library import bind, llama

_VERSION = (10, 0)
_HELLO = struct.pack("<BQ24x", 14, 24)  # command, size, and no transport but TCP
_ANSWER = struct.Struct("<QBB26x")  # size, major and minor version
_PATIENCE = 5  # seconds
# Probes after 10 s of silence and then every 5 s, so that a machine that is gone is missed in 30 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}

_device_count = bind("ggml_backend_reg_dev_count", c_size_t, c_void_p)
_device = bind("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
_free_backend = bind("ggml_backend_free", None, c_void_p)
_set_abort_callback = bind("ggml_set_abort_callback", c_void_p, c_void_p)


def bind_rpc(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    if not llama.llama_supports_rpc():
        raise WorkerError(
            "This build of llama-cpp-python has no RPC back end; reinstall it with "
            '`CMAKE_ARGS="-DGGML_RPC=on" pip install --force-reinstall --no-deps --no-cache-dir '
            f"--no-binary llama-cpp-python llama-cpp-python=={llama.__version__}`."
        )
    return bind(f"ggml_backend_rpc_{name}", result, *arguments)


def own_sockets() -> list[Any]:
    """This process's TCP sockets. ggml has no call that tells which are its own."""
    return psutil.Process().net_connections("tcp4")


def borrow_socket(descriptor: int) -> socket.socket:
    duplicate = socket.socket(fileno=os.dup(descriptor))
    duplicate.setblocking(True)  # a default timeout would have unblocked the original too
    return duplicate


class Connection:
    """Keeps ggml connected to a worker for as long as anything refers to it. A worker has one
    client at a time, so all of a process's models share one connection; see `connect`."""

    def __init__(self, address: str) -> None:
        self.address = address
        open_backend = bind_rpc("init", c_void_p, c_char_p, c_uint32)
        peer = _greet(address)
        _set_abort_callback(_abort_callback)
        if not (backend := open_backend(address.encode(), 0)):
            raise WorkerError(f"The RPC worker at {address} has gone away.")
        weakref.finalize(self, _free_backend, backend)
        registry = bind_rpc("add_server", c_void_p, c_char_p)(address.encode())
        self.devices: list[int] = [_device(registry, i) for i in range(_device_count(registry))]
        self._sockets = [
            borrow_socket(each.fd) for each in own_sockets() if tuple(each.raddr) == peer
        ]
        for each in self._sockets:
            weakref.finalize(self, each.close)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in _KEEPALIVE.keys() & vars(socket).keys():
                each.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    @property
    def is_lost(self) -> bool:
        try:
            return any(
                not each.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) for each in self._sockets
            )
        except OSError as error:
            return not isinstance(error, BlockingIOError)


_connections = weakref.WeakValueDictionary[str, Connection]()
_connecting = threading.Lock()


def connect(address: str) -> Connection:
    with _connecting:
        connection = _connections.get(address) or Connection(address)
        _connections[address] = connection
    if connection.is_lost:
        raise WorkerError(f"The RPC worker at {address} has gone away.")
    return connection


def _greet(address: str) -> tuple[str, int]:
    """Make sure that a worker of our version answers there. Returns its numeric address."""
    host, _, port = address.partition(":")
    try:
        peer = socket.gethostbyname(host), int(port)
        link = socket.create_connection(peer, _PATIENCE)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise WorkerError(
            f"Cannot reach the RPC worker at {address} ({reason}); "
            "start it with `paceline rpc-server`."
        ) from None
    try:
        with link, link.makefile("rb") as stream:
            link.sendall(_HELLO)
            answer = stream.read(_ANSWER.size)
    except TimeoutError:
        raise WorkerError(
            f"{address} gave no answer in {_PATIENCE} s: it is not an RPC worker, "
            "or it is serving another client."
        ) from None
    except OSError:
        answer = b""
    size, major, minor = _ANSWER.unpack(answer.ljust(_ANSWER.size))
    if size + 8 != len(answer):
        raise WorkerError(f"{address} is not an RPC worker, or is a much older one.")
    if major != _VERSION[0] or minor > _VERSION[1]:
        raise WorkerError(
            f"The RPC worker at {address} speaks version {major}.{minor} of the protocol, "
            "not {}.{}; run the same Paceline on both machines.".format(*_VERSION)
        )
    return peer


def _before_abort(message: bytes) -> None:
    """ggml gives up on a thread of its own, while the caller waits for an answer that cannot come.
    So nothing can be raised; all that is left is to say why, and to end without a core dump."""
    if b"Remote RPC server crashed" not in message:
        os.write(2, message + b"\n")
        return
    connections = list(_connections.values())
    lost = [each for each in connections if each.is_lost] or connections
    addresses = " or ".join(each.address for each in lost)
    try:
        os.write(2, f"Error: The RPC worker at {addresses} has gone away.\n".encode())
        sys.stdout.flush()
    finally:
        os._exit(1)


_abort_callback = CFUNCTYPE(None, c_char_p)(_before_abort)
