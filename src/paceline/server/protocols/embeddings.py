"""The embedding and reranking routes, in the formats of OpenAI and llama-server."""

import base64
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np
from fastapi import APIRouter, Response

from paceline.native.arrays import FloatArray
from paceline.runtime.base import Runtime
from paceline.runtime.embedding.embedder import PendingEmbedding
from paceline.server.bodies import Array, Body
from paceline.server.errors import invalid, route_disabled
from paceline.server.json_route import JsonRoute
from paceline.server.limits import MAX_EMBEDDING_INPUTS
from paceline.server.protocols.prompts import build_media_prompt, split_prompts, tokenize_prompt
from paceline.server.service import Service, ServiceDep
from paceline.server.tenant import Tenant, TenantDep
from paceline.server.wire import Json, JsonResponse

router = APIRouter(route_class=JsonRoute)

Result = TypeVar("Result")


class EmbeddingBody(Body):
    input: str | list[Any] | dict[str, Any] | None = None
    content: str | list[Any] | dict[str, Any] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embd_normalize: int | None = None
    dimensions: int | None = None
    cache_salt: str | None = None
    truncate: bool | int | None = None


class RerankBody(Body):
    query: str
    documents: Array[str] | None = None
    texts: Array[str] | None = None
    top_n: int | None = None
    return_text: bool = False
    truncate: bool | int | None = None


@router.post("/v1/embeddings")
async def openai_embeddings(
    body: EmbeddingBody, service: ServiceDep, tenant: TenantDep
) -> Response:
    scope = tenant.cache_scope(body.cache_salt)

    def embed(runtime: Runtime) -> PendingEmbedding[FloatArray]:
        inputs = _build_inputs(runtime, service, body)
        return runtime.embedder.embed(
            inputs, body.embd_normalize, body.dimensions, _truncation(service, body), scope=scope
        )

    def format_result(rows: FloatArray, tokens: int) -> Json:
        data = [
            {"object": "embedding", "index": index, **_encode_embedding(row, body.encoding_format)}
            for index, row in enumerate(rows)
        ]
        return _build_envelope(service, tokens) | {"data": data}

    return await respond(tenant, "--embeddings", embed, format_result)


@router.post("/embedding")
@router.post("/embeddings")
async def embeddings(body: EmbeddingBody, service: ServiceDep, tenant: TenantDep) -> Response:
    """Return embeddings in llama-server's format, with a row per token if there is no pooling."""
    scope = tenant.cache_scope(body.cache_salt)

    def embed(runtime: Runtime) -> PendingEmbedding[Any]:
        inputs, embedder = _build_inputs(runtime, service, body), runtime.embedder
        if embedder.pooling == "none":
            return embedder.embed_tokens(inputs, _truncation(service, body), scope=scope)
        return embedder.embed(
            inputs, body.embd_normalize, body.dimensions, _truncation(service, body), scope=scope
        )

    def format_result(results: FloatArray | list[FloatArray], tokens: int) -> list[Json]:
        return [
            {"index": index, "embedding": np.atleast_2d(rows).tolist()}
            for index, rows in enumerate(results)
        ]

    return await respond(tenant, "--embeddings", embed, format_result)


@router.post("/rerank")
@router.post("/reranking")
@router.post("/v1/rerank")
@router.post("/v1/reranking")
async def rerank(body: RerankBody, service: ServiceDep, tenant: TenantDep) -> Response:
    """Rank documents by relevance to a query.

    The response's format depends on whether the body gives them as `documents` or as `texts`.
    """

    def rank(runtime: Runtime) -> PendingEmbedding[Any]:
        if runtime.embedder.pooling != "rank":
            raise route_disabled("--rerank")
        documents = body.documents or body.texts or []
        check_count("documents", documents)
        return runtime.embedder.rerank(
            body.query, documents, body.top_n, _truncation(service, body)
        )

    def format_result(ranked: list[Any], tokens: int) -> Json | list[Json]:
        if body.documents:
            results = [{"index": each.index, "relevance_score": each.score} for each in ranked]
            return _build_envelope(service, tokens) | {"results": results}
        return [
            {"index": each.index, "score": each.score}
            | ({"text": each.document} if body.return_text else {})
            for each in ranked
        ]

    return await respond(tenant, "--rerank", rank, format_result)


async def respond(
    tenant: Tenant,
    flag: str,
    start: Callable[[Runtime], PendingEmbedding[Result]],
    format_result: Callable[[Result, int], Any],
) -> Response:
    """Run the embedding or reranking call that `start` submits, and return its JSON response.

    The JSON is encoded on a worker thread. `flag` is the command-line flag to suggest if the server
    does not serve embeddings.
    """
    if not tenant.service.description.serves_embeddings:
        raise route_disabled(flag)
    result, tokens = await tenant.embed(start)
    return await tenant.run_in_thread(lambda: JsonResponse(format_result(result, tokens)))


def _truncation(service: Service, body: EmbeddingBody | RerankBody) -> bool | int:
    return service.options.truncate if body.truncate is None else body.truncate


def _build_inputs(runtime: Runtime, service: Service, body: EmbeddingBody) -> list[Any]:
    field, raw = ("content", body.content) if body.input is None else ("input", body.input)
    if raw is None:
        raise invalid("input", "it is missing")

    def build_input(prompt: Any) -> Any:
        match prompt:
            case {"multimodal_data": media} if media:
                return build_media_prompt(runtime, field, prompt, service.media_marker)
            case {"prompt_string": str(text)} | str(text):
                return text
        return tokenize_prompt(runtime, field, prompt, add_special=True)

    prompts = split_prompts(raw)
    check_count(field, prompts)
    return list(map(build_input, prompts))


def check_count(field: str, items: list[Any]) -> None:
    if not 0 < len(items) <= MAX_EMBEDDING_INPUTS:
        raise invalid(field, f"it should have from 1 to {MAX_EMBEDDING_INPUTS:,} items")


def _encode_embedding(row: FloatArray, encoding: str) -> Json:
    if encoding == "float":
        return {"embedding": row.tolist()}
    text = base64.b64encode(row.astype("<f4").tobytes()).decode()
    return {"embedding": text, "encoding_format": encoding}


def _build_envelope(service: Service, tokens: int) -> Json:
    """Build the `model`, `object` and `usage` fields that surround a list of results."""
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"model": service.description.name, "object": "list", "usage": usage}
