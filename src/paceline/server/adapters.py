"""The LoRA adapters, and their scales for requests that give none."""

from typing import Any

from fastapi import APIRouter

from paceline.server.json_route import JsonRoute
from paceline.server.service import Served
from paceline.server.wire import Json

router = APIRouter(route_class=JsonRoute)


@router.get("/lora-adapters")
async def adapters(service: Served) -> list[Json]:
    loaded = service.description.info.adapters
    scales = dict(service.defaults.get("lora", [(each.id, each.scale) for each in loaded]))
    return [
        {"id": each.id, "path": str(each.path), "scale": scales.get(each.id, 0.0)}
        for each in loaded
    ]


@router.post("/lora-adapters")
async def scale_adapters(scales: list[Any], service: Served) -> Json:
    """Those that are not listed are switched off. Running requests keep theirs."""
    options = await service.call(lambda runtime: runtime.options({"lora": scales}))
    service.defaults["lora"] = options.lora
    return {"success": True}
