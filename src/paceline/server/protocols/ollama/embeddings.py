"""Ollama's /api/embed, and the older /api/embeddings."""

import time

from fastapi import APIRouter, Response

from paceline.native.arrays import FloatArray
from paceline.server.json_route import JsonRoute
from paceline.server.protocols.embeddings import check_count, respond
from paceline.server.protocols.ollama.bodies import OllamaEmbedBody, OllamaEmbeddingsBody
from paceline.server.protocols.ollama.generation import nanoseconds
from paceline.server.tenant import TenantDep
from paceline.server.wire import Json, JsonResponse

router = APIRouter(route_class=JsonRoute)


@router.post("/api/embed")
async def ollama_embed(body: OllamaEmbedBody, tenant: TenantDep) -> Response:
    started, model = time.monotonic(), body.model or tenant.service.description.name
    tenant.service.keep_alive(body.keep_alive_seconds)
    if not body.input:
        return JsonResponse({"model": model, "embeddings": []})
    texts = [body.input] if isinstance(body.input, str) else body.input
    check_count("input", texts)

    def format_result(rows: FloatArray, tokens: int) -> Json:
        return {
            "model": model,
            "embeddings": rows.tolist(),
            "total_duration": nanoseconds(time.monotonic() - started),
            "prompt_eval_count": tokens,
        }

    return await respond(
        tenant,
        "--embeddings",
        lambda runtime: runtime.embedder.embed(
            texts, None, body.dimensions or None, body.truncate, scope=tenant.cache_scope(None)
        ),
        format_result,
    )


@router.post("/api/embeddings")
async def ollama_embeddings(body: OllamaEmbeddingsBody, tenant: TenantDep) -> Response:
    """Embed one text. As in Ollama, the vector is not normalized."""
    tenant.service.keep_alive(body.keep_alive_seconds)
    if not body.prompt:
        return JsonResponse({"embedding": []})
    truncate, scope = tenant.service.options.truncate, tenant.cache_scope(None)
    return await respond(
        tenant,
        "--embeddings",
        lambda runtime: runtime.embedder.embed([body.prompt], -1, None, truncate, scope=scope),
        lambda rows, tokens: {"embedding": rows[0].tolist()},
    )
