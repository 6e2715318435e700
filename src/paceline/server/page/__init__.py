"""The chat page at `/`: its static files, and the routes that serve them."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
FILES = {
    "/" if file.name == "index.html" else f"/ui/{file.name}": file.name
    for file in files(__name__).iterdir()
    if PurePath(file.name).suffix in _MEDIA_TYPES
}
"""The file name for each URL path. These paths need no API key."""

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # A browser would look up the host of a link in a reply.
}


def create_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for path, name in FILES.items():
        router.add_api_route(path, _create_endpoint(name), methods=["GET", "HEAD"])
    return router


def _create_endpoint(name: str) -> Callable[[], Awaitable[Response]]:
    content = (files(__name__) / name).read_bytes()
    media_type = _MEDIA_TYPES[PurePath(name).suffix]

    async def send_file() -> Response:
        return Response(content, headers=_SECURITY_HEADERS, media_type=media_type)

    return send_file
