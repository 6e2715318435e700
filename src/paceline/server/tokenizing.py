"""Tokenizing and detokenizing."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field

from paceline.api.runtime import Runtime
from paceline.errors import PromptError
from paceline.server import prompts
from paceline.server.bodies import Body
from paceline.server.errors import invalid
from paceline.server.json_route import JsonRoute
from paceline.server.service import Served
from paceline.server.wire import JsonResponse

router = APIRouter(route_class=JsonRoute)


class TokenizeBody(Body):
    content: str | list[int | str] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: list[int] = Field([])


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, service: Served) -> Response:
    def work(runtime: Runtime) -> Response:
        switches = {"add_special": body.add_special, "parse_special": body.parse_special}
        tokens = prompts.tokenize(runtime, "content", body.content, **switches).tolist()
        if body.with_pieces:
            with runtime.vocabulary() as vocabulary:
                tokens = [{"id": t, "piece": _shown(vocabulary.pieces[t])} for t in tokens]
        return JsonResponse({"tokens": tokens})

    return await service.call(work)


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: Served) -> dict[str, Any]:
    try:
        return {
            "content": await service.call(lambda runtime: runtime.detokenize(body.tokens, True))
        }
    except PromptError as error:
        raise invalid("tokens", str(error).rstrip(".")) from None


def _shown(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
