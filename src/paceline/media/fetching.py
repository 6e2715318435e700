"""Fetching a URL that a stranger chose, without giving them a way into the local network."""

import contextlib
import http.client
import ipaddress
import socket
import ssl
import string
import threading
import time
from collections.abc import Iterator
from urllib.parse import quote, urljoin, urlsplit

from paceline.errors import PromptError

_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 5
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")


def is_public(text: str) -> bool:
    """An IPv6 address that carries an IPv4 address is judged by that."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if carried := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(carried))
        return address in _GLOBAL_UNICAST and address.is_global
    return address.is_global and not address.is_multicast


def fetch(url: str, max_bytes: int, seconds: float, *, allows_private: bool) -> bytes:
    deadline = time.monotonic() + seconds
    try:
        for _ in range(_MOST_REDIRECTS + 1):
            with _response(url, deadline, allows_private) as response:
                if response.status not in _REDIRECTS:
                    return _body(response, max_bytes)
                url = urljoin(url, response.getheader("Location", ""))
        reason = f"it redirects more than {_MOST_REDIRECTS} times"
    except PromptError:
        raise
    except socket.gaierror:
        reason = "its host is unknown"
    except ssl.SSLCertVerificationError:
        reason = "its certificate is not trusted"
    except (OSError, http.client.HTTPException):
        is_late = time.monotonic() >= deadline
        reason = f"it takes more than {seconds:g} seconds" if is_late else "the connection failed"
    except ValueError:
        reason = "it is not a valid http(s) URL"
    raise _failure(reason)


def _failure(reason: str) -> PromptError:
    return PromptError(f"Cannot fetch the URL: {reason}.")


@contextlib.contextmanager
def _response(
    url: str, deadline: float, allows_private: bool
) -> Iterator[http.client.HTTPResponse]:
    """The socket is our own, so that no proxy and no second look-up can change where it leads."""
    parts = urlsplit(url)
    if parts.scheme not in _PORTS or not parts.hostname:
        raise ValueError
    host, port = parts.hostname, parts.port or _PORTS[parts.scheme]
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    with contextlib.ExitStack() as stack:
        channel = stack.enter_context(_connect(host, port, deadline, allows_private))
        stack.enter_context(_cut_at(deadline, channel))
        connection = http.client.HTTPConnection(host, port)
        connection.default_port = _PORTS[parts.scheme]
        if parts.scheme == "https":
            secured = ssl.create_default_context().wrap_socket(channel, server_hostname=host)
            channel = stack.enter_context(secured)
        connection.sock = channel
        headers = {"User-Agent": "paceline", "Accept": "*/*"}
        connection.request("GET", quote(target, string.punctuation), headers=headers)
        yield stack.enter_context(connection.getresponse())


def _connect(host: str, port: int, deadline: float, allows_private: bool) -> socket.socket:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    if not (allows_private or all(is_public(str(address[0])) for *_, address in found)):
        raise _failure(
            "it leads to a private address, which needs media_allow_private_urls "
            "(--media-allow-private-urls)"
        )
    for index, (family, kind, protocol, _, address) in enumerate(found):
        if (left := deadline - time.monotonic()) <= 0:
            break
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_connected:
            channel = unless_connected.enter_context(socket.socket(family, kind, protocol))
            channel.settimeout(left / (len(found) - index))
            channel.connect(address)
            channel.settimeout(left)
            unless_connected.pop_all()
            return channel
    raise ConnectionError


@contextlib.contextmanager
def _cut_at(deadline: float, channel: socket.socket) -> Iterator[None]:
    """A socket's own timeout begins anew with every byte, which a peer could send one by one."""

    def cut() -> None:
        with contextlib.suppress(OSError):
            handle.shutdown(socket.SHUT_RDWR)

    with channel.dup() as handle:  # TLS takes the original over
        timer = threading.Timer(deadline - time.monotonic(), cut)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if time.monotonic() >= deadline:  # a cut can look like the end of the body
                raise TimeoutError


def _body(response: http.client.HTTPResponse, max_bytes: int) -> bytes:
    if response.status != http.HTTPStatus.OK:
        raise _failure(f"its server answers with status {response.status}")
    if (response.length or 0) > max_bytes or len(data := response.read(max_bytes + 1)) > max_bytes:
        raise _failure(f"it has more than {max_bytes / 2**20:g} MiB")
    if response.length:
        raise http.client.IncompleteRead(b"")
    return data
