"""The routes that the router answers itself: listing, describing, loading and unloading models."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric
from prometheus_client.parser import text_string_to_metric_families

from paceline.errors import PacelineError
from paceline.hub import resolve_projector
from paceline.hub.ollama import read_modelfile
from paceline.server import wire
from paceline.server.errors import HttpError, route_disabled
from paceline.server.json_route import read_json
from paceline.server.metrics import format_metrics
from paceline.server.protocols import results
from paceline.server.protocols.ollama import cards
from paceline.server.protocols.ollama.models import add_refusals
from paceline.server.router.catalog import ModelEntry
from paceline.server.router.dispatch import Dispatcher
from paceline.server.router.proxy import UnreachableError, send_request
from paceline.server.router.service import RouterDep, RouterService
from paceline.server.wire import Json

router = APIRouter()

_DRAIN_POLL_SECONDS = 0.25


class _Forward(Response):
    """A response that sends its request on to the model that the query names."""

    def __init__(self, service: RouterService, path: str) -> None:
        super().__init__()
        self._dispatcher = Dispatcher(service, path)

    async def __call__(self, *arguments: Any) -> None:
        await self._dispatcher(*arguments)


@router.head("/health", include_in_schema=False)
@router.head("/v1/health", include_in_schema=False)
@router.get("/health")
@router.get("/v1/health")
async def router_health(service: RouterDep) -> Json:
    service.check_ready()
    return {"status": "ok"}


@router.get("/props", response_model=None)
async def router_props(service: RouterDep, model: str = "") -> Json | Response:
    service.check_ready()
    if model:
        return _Forward(service, "/props")
    return {
        "role": "router",
        "max_instances": service.limits.models_max,
        "models_autoload": service.limits.models_autoload,
        "build_info": results.BUILD_INFO,
    }


@router.head("/v1/models", include_in_schema=False)
@router.get("/models")
@router.get("/v1/models")
async def list_models(service: RouterDep, reload: bool = False) -> Json:
    entries = await service.list_entries(reload=reload)
    return {"object": "list", "data": [await _describe(service, entry) for entry in entries]}


@router.get("/v1/models/{name:path}")
async def describe_model(name: str, service: RouterDep) -> Json:
    return await _describe(service, await service.find_entry(name))


async def _describe(service: RouterService, entry: ModelEntry) -> Json:
    status: Json = {"value": service.pool.status(entry.name)}
    if (exit_code := service.pool.exit_codes.get(entry.name)) is not None:
        status |= {"failed": True, "exit_code": exit_code}
    task, modalities = await asyncio.to_thread(_read_task_and_modalities, entry)
    if (process := service.pool.serving(entry.name)) and process.loaded:
        modalities = list(process.loaded.info.modalities)
    return {
        "id": entry.name,
        "aliases": entry.aliases,
        "tags": entry.load.tags,
        "object": "model",
        "created": service.start_time,
        "owned_by": "llamacpp",  # clients recognize llama-server's API by this
        "status": status,
        "architecture": {"input_modalities": modalities, "output_modalities": ["text"]},
        "paceline": {"task": task},
    }


def _read_task_and_modalities(entry: ModelEntry) -> tuple[str | None, list[str]]:
    """Read a model's task and inputs from the headers of its files. A damaged one has no task."""
    if not entry.path:
        return None, ["text"]
    try:
        task, projector = cards.read_summary(entry.path).task, _find_projector(entry)
        keys = cards.read_summary(projector).metadata if projector else {}
    except (PacelineError, OSError):
        return None, ["text"]
    encoders = {"image": "clip.has_vision_encoder", "audio": "clip.has_audio_encoder"}
    return task, ["text", *(name for name, key in encoders.items() if keys.get(key))]


def _find_projector(entry: ModelEntry) -> Path | None:
    load = entry.load
    if load.mmproj:
        return path if (path := Path(load.mmproj).expanduser()).is_file() else None
    if not load.mmproj_auto:
        return None
    return resolve_projector(load.source, hf_file=load.hf_file, offline=True)


async def _find_named_entry(request: Request, service: RouterService) -> ModelEntry:
    def read_name(body: Any) -> object:
        return body.get("model") or body.get("name") if isinstance(body, dict) else None

    _, name = await read_json(request, read_name)
    return await service.find_entry(name)


@router.post("/models/load")
async def load_model(request: Request, service: RouterDep) -> Json:
    """Load the body's `model`, and answer once it is ready."""
    entry = await _find_named_entry(request, service)
    async with service.pool.use(entry, request.scope["tenant"]):
        return {"success": True}


@router.post("/models/unload")
async def unload_model(request: Request, service: RouterDep) -> Json:
    """Unload the body's `model`, and answer once its requests have finished and it is gone."""
    await service.pool.unload((await _find_named_entry(request, service)).name)
    return {"success": True}


@router.get("/models/sse")
async def model_events(service: RouterDep) -> Response:
    """Stream an event whenever a model's status changes."""

    async def stream() -> AsyncIterator[bytes]:
        events = service.subscribe()
        try:
            yield wire.PING
            while not service.is_draining:
                with contextlib.suppress(TimeoutError):
                    yield wire.encode_event(
                        await asyncio.wait_for(events.get(), _DRAIN_POLL_SECONDS)
                    )
        finally:
            service.unsubscribe(events)

    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(stream(), headers=headers, media_type=wire.EVENT_STREAM.decode())


@router.get("/metrics")
async def router_metrics(request: Request, service: RouterDep, model: str = "") -> Response:
    """Return one model's metrics, or those of all loaded models with a `model` label."""
    if model:
        return _Forward(service, "/metrics")
    presets = (entry.preset.server for entry in service.catalog.entries.values())
    if not service.options.metrics and not any(each.get("metrics") for each in presets):
        raise route_disabled("--metrics")
    families: dict[str, Metric] = {}
    for name in list(service.pool.processes):
        text = await _scrape(request, service, name)
        for family in text_string_to_metric_families(text):
            merged = families.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            for sample in family.samples:
                merged.add_sample(sample.name, {**sample.labels, "model": name}, sample.value)
    return Response(format_metrics(list(families.values())), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _scrape(request: Request, service: RouterService, name: str) -> str:
    if process := service.pool.serving(name):
        with contextlib.suppress(UnreachableError, HttpError):
            async with send_request(process, request.scope, b"") as upstream:
                if (await upstream.read_head()).status_code == 200:
                    return b"".join([part async for part in upstream.read_body()]).decode()
    return ""


@router.get("/api/tags")
async def router_tags(service: RouterDep) -> Json:
    def format_listings() -> Iterator[Json]:
        for entry in entries:
            with contextlib.suppress(PacelineError, OSError):  # a damaged file hides no other
                if entry.path:
                    yield cards.format_listing(entry.name, cards.read_summary(entry.path))

    entries = await service.list_entries()
    return {"models": await asyncio.to_thread(list, format_listings())}


@router.post("/api/show")
async def router_show(request: Request, service: RouterDep) -> Json:
    def format_details() -> Json:
        if not entry.path:
            raise HttpError(404, f"{entry.name} is not on this machine; `paceline pull` gets it.")
        return cards.format_details(
            cards.read_summary(entry.path),
            read_modelfile(entry.path, entry.load.source, entry.name),
            takes_images="image" in _read_task_and_modalities(entry)[1],
        )

    entry = await _find_named_entry(request, service)
    return await asyncio.to_thread(format_details)


@router.get("/api/ps")
async def router_ps(service: RouterDep) -> Json:
    running = [
        (name, process.loaded.info, process.resident_bytes, process.seconds_until_unload)
        for name, process in service.pool.processes.items()
        if process.loaded and service.pool.serving(name)
    ]
    return {"models": [await asyncio.to_thread(cards.format_running, *each) for each in running]}


add_refusals(
    router, {"POST /models": "run `paceline pull NAME`", "DELETE /models": "run `paceline rm NAME`"}
)
