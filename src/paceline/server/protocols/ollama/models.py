"""Ollama's routes that describe the server and its model, and those that Paceline does not have."""

from collections.abc import Awaitable, Callable

import psutil
from fastapi import APIRouter

from paceline.server.bodies import Body
from paceline.server.errors import HttpError
from paceline.server.json_route import JsonRoute
from paceline.server.protocols.ollama import cards
from paceline.server.tenant import TenantDep
from paceline.server.wire import Json
from paceline.version import __version__

router = APIRouter(route_class=JsonRoute)
stateless_router = APIRouter(route_class=JsonRoute)
"""The routes whose answers depend on no model."""

# Clients choose features by Ollama's version. This one has every field that is implemented here.
_API_VERSION = "0.12.11"
_CREATE = (
    "name the GGUF file or the folder when you run `paceline serve`, or use `paceline convert`"
)
_REPLACEMENTS = {
    "POST /api/pull": "run `paceline pull NAME`",
    "DELETE /api/delete": "run `paceline rm NAME`",
    "POST /api/create": _CREATE,
    "HEAD POST /api/blobs/{digest}": _CREATE,
    "POST /api/copy": "give a model another name with `paceline serve --alias` or --models-preset",
    "POST /api/push": "run `hf upload`",
}


class ShowBody(Body):
    model: str = ""
    name: str = ""
    """The older name of `model`."""


@router.get("/api/tags")
async def ollama_tags(tenant: TenantDep) -> Json:
    model = tenant.service.description
    listing = await tenant.run_in_thread(
        lambda: cards.format_listing(model.name, cards.read_summary(model.info.path))
    )
    return {"models": [listing]}


@router.post("/api/show")
async def ollama_show(body: ShowBody, tenant: TenantDep) -> Json:
    model = tenant.service.description
    return await tenant.run_in_thread(
        lambda: cards.format_details(
            cards.read_summary(model.info.path),
            model.modelfile,
            takes_images="image" in model.info.modalities,
            template=model.chat_template,
        )
    )


@router.get("/api/ps")
async def ollama_ps(tenant: TenantDep) -> Json:
    service = tenant.service
    model, seconds_left = service.description, service.seconds_until_unload
    if service.is_sleeping:
        return {"models": []}
    resident = psutil.Process().memory_info().rss
    running = await tenant.run_in_thread(
        lambda: cards.format_running(model.name, model.info, resident, seconds_left)
    )
    return {"models": [running]}


@stateless_router.get("/api/version")
async def ollama_version() -> Json:
    return {"version": _API_VERSION, "paceline": __version__}


def _refuse(advice: str) -> Callable[[], Awaitable[None]]:
    async def refuse() -> None:
        raise HttpError(501, f"Paceline does not manage models over HTTP; {advice}.")

    return refuse


def add_refusals(target: APIRouter, replacements: dict[str, str]) -> None:
    """Add routes, given as "METHOD... PATH", that only say which command to use."""
    for route, advice in replacements.items():
        *methods, path = route.split()
        target.add_api_route(path, _refuse(advice), methods=methods, include_in_schema=False)


add_refusals(stateless_router, _REPLACEMENTS)
