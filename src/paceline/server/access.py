"""Access control: API keys, cross-origin requests and DNS rebinding."""

import hashlib
import hmac
import ipaddress
import os
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.errors import OptionError
from paceline.options.server import ServerOptions
from paceline.server import page
from paceline.server.errors import HttpError
from paceline.textfiles import read_text

_PAGE_PATHS = ("", *page.FILES)  # "" is --api-prefix without its final slash
_KEYLESS_PATHS = ("/health", "/v1/health")
_PRIVATE_DOMAINS = (".localhost", ".internal")  # reserved, so no site can have a name in them


def read_api_keys(options: ServerOptions) -> list[str]:
    """Collect the API keys from the options `api_key` (or else LLAMA_API_KEY) and `api_key_file`.

    An option that is set but gives no key is an error, because it would leave the server open.
    """
    if "api_key" in options.model_fields_set and not options.api_key:
        raise OptionError("The api_key is empty. Give a key, or leave the option out.")
    keys = list(options.api_key) or os.environ.get("LLAMA_API_KEY", "").replace(",", " ").split()
    for path in options.api_key_file:
        lines = map(str.strip, read_text(path, error=OptionError).splitlines())
        file_keys = [line for line in lines if line and not line.startswith("#")]
        if not file_keys:
            raise OptionError(f"There is no key in {path}. Write one key on each line.")
        keys += file_keys
    return keys


def is_open_to_network(options: ServerOptions) -> bool:
    """Whether other machines can use the server without a key."""
    return not all(map(is_local, options.host)) and not read_api_keys(options)


def is_local(host: str) -> bool:
    """Whether only this machine can reach a server that listens on `host`."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".sock")


class AccessMiddleware:
    """Refuses a request with a wrong API key, origin or Host, before its body is read.

    It sets `scope["tenant"]` to the digest of the request's API key, or to "" if there is none.
    """

    def __init__(self, app: ASGIApp, options: ServerOptions, keys: list[str]) -> None:
        self._app = app
        self._key_digests = [_digest(key.encode()) for key in keys]
        self._prefix = options.api_prefix.rstrip("/")
        self._cors = _CorsMiddleware(
            self._check_and_forward,
            allow_origins=[origin.rstrip("/") for origin in options.cors_origins],
            allow_methods=options.cors_methods.replace(",", " ").split(),
            allow_headers=options.cors_headers.replace(",", " ").split(),
            allow_credentials=options.cors_credentials,
        )
        machine = socket.gethostname().lower()
        short_name = machine.partition(".")[0]
        self._trusted_names = {"localhost", machine, short_name, f"{short_name}.local"}
        self._trusted_names.update(map(_parse_hostname, options.cors_origins))
        self._checks_host = not keys and all(map(is_local, options.host))
        self._allows_any_site = "*" in options.cors_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif self._has_listed_origin(Headers(scope=scope)):
            # Only these requests need CORS headers, and the middleware wraps every streamed event.
            await self._cors(scope, receive, send)
        else:
            await self._check_and_forward(scope, receive, send)

    async def _check_and_forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scope["tenant"] = self._find_tenant(headers)
        app = self._app
        if scope["method"] == "OPTIONS":
            app = Response()  # grants nothing; `_cors` answers the preflights of listed origins
        elif error := self._find_error(scope, headers):
            app = error.to_response(scope["path"].removeprefix(self._prefix))
        await app(scope, receive, send)

    def _find_error(self, scope: Scope, headers: Headers) -> HttpError | None:
        """Return the error with which to refuse a request, or None if it may pass."""
        path = scope["path"].removeprefix(self._prefix)
        if path in _PAGE_PATHS and scope["method"] in ("GET", "HEAD"):
            return None
        if not self._allows_any_site and not self._has_listed_origin(headers):
            if self._has_untrusted_host(scope, headers):
                return HttpError(
                    403,
                    f"The Host {headers['host']!r:.80} is not a name of this machine; list its "
                    "origin in --cors-origins, or set --api-key.",
                )
            # CORSMiddleware would only hide the response from the page. The request would still
            # run, and could use the model or erase a slot.
            if _is_cross_origin(headers):
                return HttpError(403, "Pages of other origins need --cors-origins.")
        if self._key_digests and path not in _KEYLESS_PATHS and not scope["tenant"]:
            return HttpError(401, "Invalid API Key", {"WWW-Authenticate": "Bearer"})
        return None

    def _has_listed_origin(self, headers: Headers) -> bool:
        return "origin" in headers and self._cors.is_allowed_origin(headers["origin"])

    def _has_untrusted_host(self, scope: Scope, headers: Headers) -> bool:
        """Detect DNS rebinding, in which a site makes its own name resolve to this machine."""
        # Starlette's TrustedHostMiddleware cannot allow every IP address, and it refuses with a
        # plain-text 400 where our clients expect a 403 in JSON.
        host = headers.get("host")
        if not self._checks_host or not host:
            return False
        # A rebound page's GET requests have neither header, so any loopback client may be one.
        has_browser_headers = "origin" in headers or "sec-fetch-site" in headers
        if not has_browser_headers and not _came_over_loopback(scope):
            return False
        name = _parse_hostname(f"//{host}").removesuffix(".")
        return not (
            name in self._trusted_names or name.endswith(_PRIVATE_DOMAINS) or _is_ip_address(name)
        )

    def _find_tenant(self, headers: Headers) -> str:
        """Return the hexadecimal digest of the request's API key, or "" if it has no valid key."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [_digest(key.strip().encode("latin-1")) for key in offered]
        # Digests have one length, and every pair is compared, so the time reveals nothing.
        valid = [a for a in digests for b in self._key_digests if hmac.compare_digest(a, b)]
        return valid[0].hex() if valid else ""


class _CorsMiddleware(CORSMiddleware):
    """Starlette's CORS middleware, changed to answer every preflight request with status 200.

    The browser enforces the methods and headers that the answer lists.
    """

    def preflight_response(self, request_headers: Headers) -> Response:
        response = super().preflight_response(request_headers)
        response.status_code = 200
        return response


def _is_cross_origin(headers: Headers) -> bool:
    """Whether a browser sent the request from a web page whose origin is not this server's."""
    if (site := headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


def _came_over_loopback(scope: Scope) -> bool:
    address, port = scope.get("server") or ("", None)
    return port is not None and is_local(address)  # a Unix socket has no port


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _parse_hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
