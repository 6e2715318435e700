"""Filling in between two texts, for code editors."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field

from paceline.api.infill import Infill
from paceline.api.runtime import Runtime
from paceline.server.bodies import Body
from paceline.server.completion import Completion, CompletionBody
from paceline.server.errors import HttpError
from paceline.server.json_route import JsonRoute
from paceline.server.prompts import tokenize
from paceline.server.service import Served, Service

router = APIRouter(route_class=JsonRoute)


class OtherFile(Body):
    filename: str = "tmp"
    text: str


class InfillBody(CompletionBody):
    prompt: str = ""
    input_prefix: str | list[int | str]
    input_suffix: str | list[int | str]
    input_extra: list[OtherFile] = Field([])


@router.post("/infill")
async def infill(body: InfillBody, service: Served) -> Response:
    return _Infill(service, body)


class _Infill(Completion):
    def __init__(self, service: Service, body: InfillBody) -> None:
        super().__init__(service, body)
        self._infill = body

    def read(self, runtime: Runtime, prompt: Any) -> Any:
        with runtime.vocabulary() as vocabulary:
            if not vocabulary.can_infill:
                raise HttpError(501, "This model cannot fill in: it has no tokens for that.")
        body = self._infill
        prefix, suffix = (
            tokenize(runtime, field, getattr(body, field), add_special=False, parse_special=False)
            for field in ("input_prefix", "input_suffix")
        )
        extra = [(file.filename, file.text) for file in body.input_extra]
        options = runtime.options(self.keywords())
        return runtime.infill_tokens(Infill(prefix, suffix, extra, prompt), options)
