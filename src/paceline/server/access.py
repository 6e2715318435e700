"""Who may call the server: keys, and the pages of other origins."""

import hashlib
import hmac
import ipaddress
import os
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.errors import OptionError
from paceline.options.server import ServerOptions
from paceline.server.errors import HttpError

_PAGE = ("", "/", "/ui/page.js", "/ui/page.css")
_HEALTH = ("/health", "/v1/health")


def read_keys(options: ServerOptions) -> list[str]:
    keys = list(options.api_key) or os.environ.get("LLAMA_API_KEY", "").replace(",", " ").split()
    if "api_key" in options.model_fields_set and not options.api_key:
        raise OptionError("The api_key is empty.")
    if path := options.api_key_file:
        try:
            lines = map(str.strip, path.read_text("utf-8-sig").splitlines())
        except (OSError, UnicodeError) as error:
            raise OptionError(f"Cannot read the api_key_file: {error}.") from None
        if not (listed := [line for line in lines if line and not line.startswith("#")]):
            raise OptionError(f"There is no key in {path}.")
        keys += listed
    return keys


def is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".sock")


class Access:
    """Middleware. It answers before a body is read."""

    def __init__(self, app: ASGIApp, options: ServerOptions, keys: list[str]) -> None:
        self._app = app
        self._options = options
        self._digests = [_digest(key.encode()) for key in keys]
        self._prefix = options.api_prefix.rstrip("/")
        self._names = {"localhost", *map(_host_of, options.cors_origins)}
        self._checks_host = not keys and all(map(is_local, options.host))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        permission = self._permission(headers.get("origin"))

        async def send_permitted(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(permission)
            await send(message)

        answer = self._own_answer(scope, headers, is_permitted=bool(permission)) or self._app
        await answer(scope, receive, send_permitted if permission else send)

    def _own_answer(self, scope: Scope, headers: Headers, *, is_permitted: bool) -> Response | None:
        options, path = self._options, scope["path"].removeprefix(self._prefix)
        if scope["method"] == "OPTIONS":
            allowed = options.cors_headers
            if allowed == "*":  # which browsers take literally beside credentials
                allowed = headers.get("access-control-request-headers", allowed)
            terms = {
                "Access-Control-Allow-Methods": options.cors_methods,
                "Access-Control-Allow-Headers": allowed,
            }
            return Response(headers=terms if is_permitted else None)
        if path in _PAGE and scope["method"] in ("GET", "HEAD"):
            return None
        if not is_permitted and self._is_from_another_site(headers):
            return HttpError(403, "Pages of other origins need --cors-origins.").response()
        if self._digests and path not in _HEALTH and not self._has_key(headers):
            return HttpError(401, "Invalid API Key", {"WWW-Authenticate": "Bearer"}).response()
        return None

    def _permission(self, origin: str | None) -> dict[str, str]:
        options = self._options
        if origin is None or not {origin, "*"} & {o.rstrip("/") for o in options.cors_origins}:
            return {}
        credentials = (
            {"Access-Control-Allow-Credentials": "true"} if options.cors_credentials else {}
        )
        return {"Access-Control-Allow-Origin": origin, "Vary": "Origin", **credentials}

    def _is_from_another_site(self, headers: Headers) -> bool:
        """Withholding CORS headers is not enough: a page could still start a request."""
        origin, site, host = (headers.get(name) for name in ("origin", "sec-fetch-site", "host"))
        if (origin is None and site is None) or "*" in self._options.cors_origins:
            return False
        # A site can make its own name resolve to this machine, and so pass for the same origin.
        name = _host_of(f"//{host}")
        if self._checks_host and name not in self._names and not _is_address(name):
            return True
        if site is not None:
            return site not in ("same-origin", "none")
        return str(origin).partition("://")[2] != host

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [_digest(each.strip().encode("latin-1")) for each in offered]
        # Digests have one length, and every pair is compared, so the time tells nothing.
        return sum(hmac.compare_digest(a, b) for a in digests for b in self._digests) > 0


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
