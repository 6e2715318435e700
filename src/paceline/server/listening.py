"""Opens the listening sockets, and runs the application with uvicorn on a background thread."""

import asyncio
import contextlib
import errno
import logging
import math
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from paceline.concurrency import wait_in_slices
from paceline.errors import OptionError, ResourceError
from paceline.options.server import ServerOptions
from paceline.runtime.base import Runtime
from paceline.server.access import is_open_to_network, read_api_keys
from paceline.server.app import create_app
from paceline.server.service import Service

logger = logging.getLogger(__name__)

# Both values are judgements.
_KEEP_ALIVE_SECONDS = 75  # longer than most proxies keep an idle connection
_SHUTDOWN_SECONDS = 2  # for cancelled requests to send their 503


class _HeaderTimeoutProtocol(H11Protocol):
    """Closes an HTTP connection unless a request's headers arrive within the keep-alive time.

    Uvicorn's own timer runs only between requests, and stops at the first byte.
    """

    _idle_timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def on_response_complete(self) -> None:
        self._idle_timer.cancel()
        self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self) -> None:
        if not self.cycle or self.cycle.response_complete:
            self.transport.close()


class Lifecycle(Protocol):
    """What a `Server` needs of the state behind its app: that of one model, or of a router."""

    options: ServerOptions

    def load(self) -> None:
        """Get ready on the calling thread. Until then, requests get 503."""

    def begin_draining(self) -> None:
        """End the responses that would otherwise go on forever."""

    def cancel_requests(self) -> None:
        """End every request with a 503."""

    def close(self) -> None: ...


class Server:
    """A running HTTP server, on a background thread. It listens as soon as it is constructed."""

    def __init__(self, service: Lifecycle, app: ASGIApp) -> None:
        self.service, options = service, service.options
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="error",
            access_log=False,
            http=_HeaderTimeoutProtocol,
            ws="none",
            timeout_keep_alive=min(math.ceil(options.timeout), _KEEP_ALIVE_SECONDS),
            ssl_keyfile=options.ssl_key_file,
            ssl_certfile=options.ssl_cert_file,
        )
        try:
            config.load()
        except (OSError, ssl.SSLError) as error:
            raise OptionError(f"Cannot use the ssl_key_file and ssl_cert_file: {error}.") from None
        with contextlib.ExitStack() as opened:
            sockets = [opened.enter_context(each) for each in _open_sockets(options, opened)]
            self._sockets = opened.pop_all()
        self.urls = [_format_url(each, options) for each in sockets]
        if is_open_to_network(options):
            logger.warning("Anyone who can reach this machine may use the server; set --api-key.")
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[sockets], daemon=True)
        self._thread.start()

    def drain(self, is_interrupted: Callable[[], bool]) -> None:
        """Stop accepting requests, and wait up to `drain_seconds` for the running ones to end."""

        def wait_for_exit(seconds: float) -> bool:
            self._thread.join(seconds)
            return not self._thread.is_alive() or is_interrupted()

        self._server.should_exit = True
        self.service.begin_draining()
        wait_in_slices(wait_for_exit, self.service.options.drain_seconds)

    def close(self) -> None:
        """Stop the server: end remaining requests with a 503, and free the model and sockets."""
        self._server.should_exit = True
        self.service.cancel_requests()
        self._thread.join(_SHUTDOWN_SECONDS)
        self._server.force_exit = True
        self._thread.join(_SHUTDOWN_SECONDS)
        self.service.close()
        self._sockets.close()


def serve_model(options: ServerOptions, open_runtime: Callable[[], Runtime]) -> Server:
    """Start the server of one model. It answers 503 until its `service.load` has returned."""
    service = Service(options, open_runtime)
    return Server(service, create_app(service, read_api_keys(options)))


def _open_sockets(options: ServerOptions, cleanup: contextlib.ExitStack) -> Iterator[socket.socket]:
    """Open a listening socket for each host. With port 0, all share the port of the first."""
    port = options.port
    for host in options.host:
        try:
            if host.endswith(".sock"):
                yield _open_unix_socket(Path(host))
                cleanup.callback(Path(host).unlink, missing_ok=True)
                continue
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            ipv4 = [each for each in found if each[0] == socket.AF_INET]
            family, *_, address = (ipv4 or found)[0]
            is_only_ipv6_host = family == socket.AF_INET6 and len(options.host) == 1
            listener = socket.create_server(
                address[:2],
                family=family,
                reuse_port=options.reuse_port,
                dualstack_ipv6=is_only_ipv6_host and socket.has_dualstack_ipv6(),
            )
        except (OSError, UnicodeError) as error:
            is_taken = getattr(error, "errno", None) == errno.EADDRINUSE
            reason = "it is in use; choose another --port" if is_taken else error
            raise ResourceError(f"Cannot listen on {host}, port {port}: {reason}.") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # drops a client that has stopped reading
            milliseconds = min(math.ceil(1000 * options.timeout), 2**31 - 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        port = listener.getsockname()[1]
        yield listener


def _open_unix_socket(path: Path) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()  # left by a server that was killed
    return socket.create_server(str(path), family=socket.AF_UNIX)


def _format_url(listener: socket.socket, options: ServerOptions) -> str:
    address = listener.getsockname()
    if isinstance(address, str):
        return address
    host = f"[{address[0]}]" if ":" in address[0] else address[0]
    scheme = "https" if options.ssl_key_file else "http"
    return f"{scheme}://{host}:{address[1]}{options.api_prefix.rstrip('/')}"
