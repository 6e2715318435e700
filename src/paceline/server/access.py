"""Who may call the server: keys, and the pages of other origins."""

import hashlib
import hmac
import ipaddress
import os
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.errors import OptionError
from paceline.options.server import ServerOptions
from paceline.server.errors import HttpError
from paceline.textfiles import read_text

_PAGE = ("", "/", "/ui/page.js", "/ui/page.css")
_HEALTH = ("/health", "/v1/health")
_PRIVATE_DOMAINS = (".localhost", ".internal")  # reserved, so no site can have a name in them


def read_keys(options: ServerOptions) -> list[str]:
    keys = list(options.api_key) or os.environ.get("LLAMA_API_KEY", "").replace(",", " ").split()
    if "api_key" in options.model_fields_set and not options.api_key:
        raise OptionError("The api_key is empty.")
    for path in options.api_key_file:
        lines = map(str.strip, read_text(path, error=OptionError).splitlines())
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
    """Middleware that refuses a request before its body is read, or else names its tenant.

    `scope["tenant"]` becomes the digest of the request's API key, or "" if it has none.
    """

    def __init__(self, app: ASGIApp, options: ServerOptions, keys: list[str]) -> None:
        self._app = app
        self._options = options
        self._digests = [_digest(key.encode()) for key in keys]
        self._prefix = options.api_prefix.rstrip("/")
        machine = socket.gethostname().lower()
        short = machine.partition(".")[0]
        self._names = {"localhost", machine, short, f"{short}.local"}
        self._names.update(map(_host_of, options.cors_origins))
        self._checks_host = not keys and all(map(is_local, options.host))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        scope["tenant"] = self._tenant(headers)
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
        if not is_permitted and (reason := self._why_forbidden(scope, headers)):
            return HttpError(403, reason).response(path)
        if self._digests and path not in _HEALTH and not scope["tenant"]:
            return HttpError(401, "Invalid API Key", {"WWW-Authenticate": "Bearer"}).response(path)
        return None

    def _permission(self, origin: str | None) -> dict[str, str]:
        options = self._options
        if origin is None or not {origin, "*"} & {o.rstrip("/") for o in options.cors_origins}:
            return {}
        credentials = (
            {"Access-Control-Allow-Credentials": "true"} if options.cors_credentials else {}
        )
        return {"Access-Control-Allow-Origin": origin, "Vary": "Origin", **credentials}

    def _why_forbidden(self, scope: Scope, headers: Headers) -> str | None:
        """Why the request may come from another site's page, or None if it cannot.

        Withholding CORS headers is not enough, since a page could still start a request.
        """
        if "*" in self._options.cors_origins:
            return None
        origin, site, host = (headers.get(name) for name in ("origin", "sec-fetch-site", "host"))
        # DNS rebinding: a site makes its own name resolve to this machine. Its GET requests then
        # have neither of the browser's headers, and only Host gives them away.
        may_be_browser = origin is not None or site is not None or _came_over_loopback(scope)
        if self._checks_host and may_be_browser and host and not self._is_own_name(host):
            return (
                f"The Host {host!r:.80} is not a name of this machine; list its origin in "
                "--cors-origins, or set --api-key."
            )
        if site is not None:
            is_foreign = site not in ("same-origin", "none")
        else:
            is_foreign = origin is not None and origin.partition("://")[2] != host
        return "Pages of other origins need --cors-origins." if is_foreign else None

    def _is_own_name(self, host: str) -> bool:
        name = _host_of(f"//{host}").removesuffix(".")
        return name in self._names or name.endswith(_PRIVATE_DOMAINS) or _is_address(name)

    def _tenant(self, headers: Headers) -> str:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [_digest(each.strip().encode("latin-1")) for each in offered]
        # Digests have one length, and every pair is compared, so the time tells nothing.
        valid = [a for a in digests for b in self._digests if hmac.compare_digest(a, b)]
        return valid[0].hex() if valid else ""


def _came_over_loopback(scope: Scope) -> bool:
    address, port = scope.get("server") or ("", None)
    return port is not None and is_local(address)  # a Unix socket has no port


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
