"""Saving, restoring and forgetting conversations."""

import time
from pathlib import Path
from typing import Literal

from fastapi import APIRouter

from paceline.server.bodies import Body
from paceline.server.errors import invalid, switched_off
from paceline.server.json_route import JsonRoute
from paceline.server.service import Served
from paceline.server.wire import Json

router = APIRouter(route_class=JsonRoute)

_LONGEST_NAME = 255  # bytes


class SlotBody(Body):
    filename: str = ""


class KeyBody(Body):
    cache_key: str


@router.post("/slots/{slot}")
async def act_on_slot(
    slot: int,
    action: Literal["save", "restore", "erase"],
    service: Served,
    body: SlotBody | None = None,
) -> Json:
    if not (folder := service.options.slot_save_path):
        raise switched_off("--slot-save-path")
    if action == "erase":
        erased = await service.manage(lambda conversations: conversations.erase_slot(slot))
        return {"id_slot": slot, "n_erased": erased}
    name = body.filename if body else ""
    path, started = _inside(folder, name), time.perf_counter()
    if action == "save":
        file = await service.manage(lambda conversations: conversations.save_slot(slot, path))
        counts = {"n_saved": file.tokens, "n_written": file.size_bytes}
    else:
        file = await service.manage(lambda conversations: conversations.restore_slot(slot, path))
        counts = {"n_restored": file.tokens, "n_read": file.size_bytes}
    timings = {f"{action}_ms": 1000 * (time.perf_counter() - started)}
    return {"id_slot": slot, "filename": name, **counts, "timings": timings}


@router.post("/cache")
async def act_on_key(action: Literal["save", "discard"], body: KeyBody, service: Served) -> Json:
    key = body.cache_key
    if action == "save":
        saved = await service.manage(lambda conversations: conversations.save(key))
        return {"cache_key": key, "n_saved": saved}
    discarded = await service.manage(lambda conversations: conversations.discard(key))
    return {"cache_key": key, "discarded": discarded}


def _inside(folder: Path, name: str) -> Path:
    is_plain = name.isprintable() and not name.startswith(".") and not set(name) & set("/\\:")
    if not is_plain or not 0 < len(name.encode()) <= _LONGEST_NAME:
        raise invalid("filename", "it should be a plain name, with no folder and no leading dot")
    if (folder / name).is_symlink():
        raise invalid("filename", "it is a link, which might lead out of the folder")
    return folder / name
