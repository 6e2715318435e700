"""Builds the FastAPI application from the routers in `protocols`.

To add a route, follow the steps in `protocols/__init__.py`. A new module's router has to be listed
in `ROUTERS` here.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Lifespan

from paceline.errors import PacelineError
from paceline.options import RequestOptions
from paceline.options.server import ServerOptions
from paceline.server import page
from paceline.server.access import AccessMiddleware
from paceline.server.bodies import TAKES_REQUEST_OPTIONS
from paceline.server.errors import HttpError
from paceline.server.protocols import embeddings
from paceline.server.protocols.anthropic import routes as anthropic
from paceline.server.protocols.llama_server import adapters, completion, slots, status, tokenize
from paceline.server.protocols.ollama import embeddings as ollama_embeddings
from paceline.server.protocols.ollama import generation as ollama_generation
from paceline.server.protocols.ollama import models as ollama_models
from paceline.server.protocols.openai import chat, completions
from paceline.server.protocols.responses import routes as responses
from paceline.server.service import Service
from paceline.version import __version__

ROUTERS = (
    completion.router,
    chat.router,
    completions.router,
    responses.router,
    anthropic.router,
    ollama_generation.router,
    ollama_embeddings.router,
    ollama_models.router,
    ollama_models.stateless_router,
    embeddings.router,
    tokenize.router,
    status.router,
    slots.router,
    adapters.router,
)


def create_app(service: Service, keys: list[str]) -> FastAPI:
    """Build the FastAPI app for the model of `service`. Empty `keys` turn authentication off."""

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        watcher = asyncio.create_task(service.watch_model())
        yield
        watcher.cancel()

    app = assemble_app(service.options, keys, ROUTERS, lifespan)
    app.state.service = service
    app.state.tenants = {}
    return app


def assemble_app(
    options: ServerOptions,
    keys: list[str],
    routers: Sequence[APIRouter],
    lifespan: Lifespan[FastAPI] | None = None,
) -> FastAPI:
    """Build an app from `routers`, with the chat page, access control and our error format."""
    prefix = options.api_prefix.rstrip("/")
    app = _App(
        title="Paceline",
        version=__version__,
        openapi_url=f"{prefix}/openapi.json",
        docs_url=None,  # Swagger UI and ReDoc load their scripts from other sites
        redoc_url=None,
        lifespan=lifespan,
    )
    for router in routers:
        app.include_router(router, prefix=prefix)
    if options.ui:
        app.include_router(page.create_router(), prefix=prefix)
    for kind in (HttpError, PacelineError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle_error)
    app.add_middleware(AccessMiddleware, options, keys)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    return HttpError.from_exception(error).to_response(request.scope["path"])


class _App(FastAPI):
    """A FastAPI application whose OpenAPI document lists our request options and error format."""

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        schemas = document["components"]["schemas"]
        options = RequestOptions.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(options["$defs"])
        for schema in schemas.values():
            if schema.pop(TAKES_REQUEST_OPTIONS, False):
                schema["properties"] = options["properties"] | schema["properties"]
        for operations in document["paths"].values():
            for operation in operations.values():
                operation["responses"].pop("422", None)  # an invalid body gets 400
                operation["responses"]["default"] = {"description": "An object with an `error`."}
        return document
