"""Builds the router's FastAPI application: its own routes, and the others for forwarding."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute

from paceline.options.server import RouterOptions, ServerOptions
from paceline.server import app as model_app
from paceline.server.access import read_api_keys
from paceline.server.listening import Server
from paceline.server.protocols.ollama.models import stateless_router
from paceline.server.router import routes
from paceline.server.router.catalog import Catalog
from paceline.server.router.dispatch import Dispatcher
from paceline.server.router.service import RouterService


def serve_models(catalog: Catalog, limits: RouterOptions, options: ServerOptions) -> Server:
    """Start the server of several models. It answers 503 until its `service.load` has returned."""
    keys = read_api_keys(options)
    service = RouterService(catalog, limits, options, keys)
    return Server(service, _create_app(service, keys))


def _create_app(service: RouterService, keys: list[str]) -> FastAPI:
    """Build the FastAPI app of a router. Empty `keys` turn authentication off."""

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        work = (service.pool.stop_expired_processes(), service.load_startup_models())
        tasks = list(map(asyncio.create_task, work))
        yield
        for task in tasks:
            task.cancel()

    def build_openapi() -> dict[str, Any]:
        routers = (*model_app.ROUTERS, routes.router)
        return model_app.assemble_app(service.options, keys, routers).openapi()

    app = model_app.assemble_app(service.options, keys, (routes.router, stateless_router), lifespan)
    app.state.service = service
    app.openapi = build_openapi  # type: ignore[method-assign]
    prefix = service.options.api_prefix.rstrip("/")
    # The first route that matches is used, so these do not hide the router's own.
    for router in model_app.ROUTERS:
        for route in router.routes:
            assert isinstance(route, APIRoute) and route.methods
            dispatcher = Dispatcher(service, route.path)
            app.router.add_route(prefix + route.path, dispatcher, list(route.methods))  # type: ignore[arg-type]
    return app
