"""ggml's RPC backend: connecting to workers, and serving as one.

ggml waits for a worker with no time limit, and aborts if one goes away, so Python checks each
worker with a handshake first. Remote devices are kept out of ggml's registry, where every later
load would find them.
"""

import contextlib
import errno
import os
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_char_p, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from paceline.concurrency import wait_in_slices
from paceline.errors import WorkerError
from paceline.native.library import bind, llama

if TYPE_CHECKING:
    from paceline.native.devices import Device

_PROTOCOL_VERSION = (10, 0)
_HELLO = struct.pack("<BQ24x", 14, 24)  # command, size, and no transport but TCP
_HELLO_REPLY = struct.Struct("<QBB26x")  # size, major and minor version
# These three times are judgements.
_PATIENCE = 5  # for a worker to accept a connection, and again for it to answer
_SHUTDOWN_SECONDS = 60  # for a server to finish the forward pass that a client has begun
_POLL_SECONDS = 0.01  # between checks that a new server is listening
# Probes after 10 s of silence and then every 5 s, so that a dead machine is noticed in 30 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}

_device_count = bind("ggml_backend_reg_dev_count", c_size_t, c_void_p)
_device = bind("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
_free_backend = bind("ggml_backend_free", None, c_void_p)
_set_abort_callback = bind("ggml_set_abort_callback", c_void_p, c_void_p)


def _bind_rpc(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Declare a function of the RPC backend, or raise a `WorkerError` if this build has none."""
    if not llama.llama_supports_rpc():
        raise WorkerError(
            "This build of libllama has no RPC back end; build it without -DGGML_RPC=OFF."
        )
    return bind(f"ggml_backend_rpc_{name}", result, *arguments)


def _list_tcp_sockets() -> list[Any]:
    """List this process's TCP sockets, since ggml has no call that returns its own."""
    return psutil.Process().net_connections("tcp4")


def _duplicate_socket(descriptor: int) -> socket.socket:
    """Return a Python socket for a connection that ggml owns. Closing it leaves ggml's open."""
    duplicate = socket.socket(fileno=os.dup(descriptor))
    duplicate.setblocking(True)  # a default timeout would have unblocked the original too
    return duplicate


class RpcConnection:
    """Keeps ggml connected to an RPC worker for as long as anything refers to this object.

    A worker serves one client at a time, so all of a process's models share one connection. Get it
    from `connect`.
    """

    def __init__(self, address: str) -> None:
        self.address = address
        open_backend = _bind_rpc("init", c_void_p, c_char_p, c_uint32)
        peer = _handshake(address)
        _set_abort_callback(_abort_callback)
        if not (backend := open_backend(address.encode(), 0)):
            raise WorkerError(f"The RPC worker at {address} has gone away.")
        weakref.finalize(self, _free_backend, backend)
        registry = _bind_rpc("add_server", c_void_p, c_char_p)(address.encode())
        self.devices: list[int] = [_device(registry, i) for i in range(_device_count(registry))]
        self._sockets = [
            _duplicate_socket(each.fd) for each in _list_tcp_sockets() if tuple(each.raddr) == peer
        ]
        for each in self._sockets:
            weakref.finalize(self, each.close)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in _KEEPALIVE.keys() & vars(socket).keys():
                each.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    @property
    def is_lost(self) -> bool:
        """Whether the worker has closed the connection or stopped answering keepalive probes."""
        try:
            return any(
                not each.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) for each in self._sockets
            )
        except OSError as error:
            return not isinstance(error, BlockingIOError)


_connections = weakref.WeakValueDictionary[str, RpcConnection]()
_connections_lock = threading.Lock()


def connect(address: str) -> RpcConnection:
    """Return the process's connection to the worker at HOST:PORT, and open it if there is none."""
    with _connections_lock:
        connection = _connections.get(address) or RpcConnection(address)
        _connections[address] = connection
    if connection.is_lost:
        raise WorkerError(f"The RPC worker at {address} has gone away.")
    return connection


def _handshake(address: str) -> tuple[str, int]:
    """Check that a worker with our protocol version answers, and return its IP address and port."""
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
            answer = stream.read(_HELLO_REPLY.size)
    except TimeoutError:
        raise WorkerError(
            f"{address} gave no answer in {_PATIENCE} s: it is not an RPC worker, "
            "or it is serving another client."
        ) from None
    except OSError:
        answer = b""
    size, major, minor = _HELLO_REPLY.unpack(answer.ljust(_HELLO_REPLY.size))
    if size + 8 != len(answer):
        raise WorkerError(f"{address} is not an RPC worker, or is a much older one.")
    if major != _PROTOCOL_VERSION[0] or minor > _PROTOCOL_VERSION[1]:
        raise WorkerError(
            f"The RPC worker at {address} speaks version {major}.{minor} of the protocol, "
            "not {}.{}; run the same Paceline on both machines.".format(*_PROTOCOL_VERSION)
        )
    return peer


def _on_abort(message: bytes) -> None:
    """Report a lost worker and exit without a core dump. ggml calls this just before it aborts.

    No exception can be raised instead: ggml aborts on a thread of its own, while the caller waits
    for an answer that will never come.
    """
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


_abort_callback = CFUNCTYPE(None, c_char_p)(_on_abort)


class RpcServer:
    """ggml's RPC server, run on a thread so that it can be stopped.

    It listens as soon as it is created, and serves one client at a time.
    """

    def __init__(
        self, host: str, port: int, devices: Sequence["Device"], threads: int, cache: Path | None
    ) -> None:
        start = _bind_rpc("start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)
        self.host, self.port = _find_free_address(host, port)
        handles = (c_void_p * len(devices))(*(device.handle for device in devices))
        endpoint = f"{self.host}:{self.port}"
        arguments = endpoint.encode(), cache and os.fsencode(cache), threads, len(handles), handles
        # Used in place of `Thread.join`, which marks the thread as dead if Ctrl-C interrupts it.
        self._ended = threading.Event()

        def serve() -> None:
            start(*arguments)
            self._ended.set()

        threading.Thread(target=serve, name="paceline-rpc", daemon=True).start()
        while not self._descriptors():
            if self._ended.wait(_POLL_SECONDS):
                raise WorkerError(f"ggml cannot serve these devices on {endpoint}.")

    def wait(self) -> None:
        wait_in_slices(self._ended.wait)

    def close(self) -> None:
        """Stop the server by shutting down its sockets: only a failed `accept` ends ggml's loop."""
        descriptors = [] if self._ended.is_set() else self._descriptors()
        for descriptor in descriptors:
            with contextlib.suppress(OSError), _duplicate_socket(descriptor) as each:
                each.shutdown(socket.SHUT_RDWR)
        has_client = len(descriptors) > 1
        self._ended.wait(_SHUTDOWN_SECONDS if has_client else 1)

    def _descriptors(self) -> list[int]:
        """Return the file descriptors of the listening socket and of any client's connection."""
        return [
            each.fd
            for each in _list_tcp_sockets()
            if each.laddr.port == self.port and self.host in (each.laddr.ip, "0.0.0.0")
        ]


def _find_free_address(host: str, port: int) -> tuple[str, int]:
    """Resolve an address and check that it is free. ggml would fail without saying why."""
    try:
        with socket.create_server((host, port)) as trial:
            address: tuple[str, int] = trial.getsockname()
            return address
    except (OSError, TypeError, UnicodeError) as error:
        is_taken = getattr(error, "errno", None) == errno.EADDRINUSE
        reason = "it is in use; choose another --port" if is_taken else error
        raise WorkerError(f"Cannot listen on {host}, port {port}: {reason}.") from None
