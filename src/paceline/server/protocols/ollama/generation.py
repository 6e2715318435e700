"""Ollama's /api/chat and /api/generate, which stream one JSON object on each line."""

import json
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from fastapi import APIRouter, Response

from paceline.engine.results import Chunk, Reply
from paceline.inputs.infill import Infill
from paceline.inputs.prompts import ChatPrompt, Prompt
from paceline.options import RequestOptions
from paceline.runtime.base import Runtime
from paceline.server import wire
from paceline.server.errors import invalid
from paceline.server.handler import GenerationHandler
from paceline.server.json_route import JsonRoute
from paceline.server.protocols import results
from paceline.server.protocols.ollama.bodies import (
    OllamaChatBody,
    OllamaGenerateBody,
    OllamaGenerationBody,
    OllamaMessage,
)
from paceline.server.protocols.prompts import tokenize_plain
from paceline.server.tenant import Tenant, TenantDep
from paceline.server.wire import Json, JsonResponse

router = APIRouter(route_class=JsonRoute)


@router.post("/api/chat")
async def ollama_chat(body: OllamaChatBody, tenant: TenantDep) -> Response:
    handler = _OllamaChatHandler(tenant, body)
    return handler if body.messages else await handler.load_or_unload()


@router.post("/api/generate")
async def ollama_generate(body: OllamaGenerateBody, tenant: TenantDep) -> Response:
    if body.template:
        raise invalid("template", "Go templates are not supported; use --chat-template, or raw")
    if body.context:
        raise invalid("context", "it is not supported; send the conversation to /api/chat")
    if (body.raw or body.suffix) and (body.system or body.images):
        raise invalid("raw" if body.raw else "suffix", "it excludes system and images")
    handler = _OllamaGenerateHandler(tenant, body)
    has_input = body.prompt or body.suffix or body.images
    return handler if has_input else await handler.load_or_unload()


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def format_empty_reply(model: str, *, is_chat: bool, is_unload: bool) -> Json:
    """Format the answer to a request without input, which only loads or unloads the model."""
    output = {"message": {"role": "assistant", "content": ""}} if is_chat else {"response": ""}
    reason = "unload" if is_unload else "load"
    return _envelope(model) | output | {"done": True, "done_reason": reason}


def _envelope(model: str) -> Json:
    return {"model": model, "created_at": datetime.now(UTC).isoformat(), "done": False}


class _OllamaHandler(GenerationHandler):
    """What Ollama's two generating routes share."""

    stream_type = wire.JSON_LINES
    request_body: OllamaGenerationBody

    def __init__(self, tenant: Tenant, body: OllamaGenerationBody) -> None:
        super().__init__(tenant, body)
        self.model_name = body.model or self.model_name
        self.modelfile = self.service.description.modelfile
        self._started = time.monotonic()
        self.service.keep_alive(body.keep_alive_seconds)

    @abstractmethod
    def format_output(self, text: str, thinking: str | None) -> Json:
        """Format the fields that hold a reply's text and reasoning, or a piece of them."""

    async def load_or_unload(self) -> Response:
        if is_unload := self.request_body.keep_alive_seconds == 0:
            await self.service.unload_if_idle()
        else:
            await self.tenant.run_with_runtime(lambda runtime: None)
        is_chat = isinstance(self, _OllamaChatHandler)
        reply = format_empty_reply(self.model_name, is_chat=is_chat, is_unload=is_unload)
        return JsonResponse(reply)

    def option_fields(self) -> Json:
        return self.request_body.option_fields(self.modelfile.parameters)

    def build_chat_prompt(self, messages: Sequence[OllamaMessage]) -> ChatPrompt:
        if self.modelfile.system and messages[0].role != "system":
            messages = [OllamaMessage(role="system", content=self.modelfile.system), *messages]
        return ChatPrompt([message.as_chat_message() for message in messages])

    def chunk_events(self, index: int, chunk: Chunk) -> Iterable[Json]:
        has_output = chunk.text or chunk.reasoning or chunk.logprobs
        return [self.build_event(chunk)] if has_output and self.request_body.stream else []

    def final_events(self, replies: Sequence[Reply]) -> Iterator[Json]:
        yield self.build_event(None) | self._format_totals(replies[0])

    def build_response(self, replies: Sequence[Reply]) -> Json:
        return self.build_event(replies[0]) | self._format_totals(replies[0])

    def build_event(self, output: Chunk | Reply | None) -> Json:
        event = _envelope(self.model_name)
        if not output:
            return event | self.format_output("", None)
        if output.logprobs:
            event["logprobs"] = results.format_logprobs(output.logprobs, self.group.options)
        return event | self.format_output(output.text, output.reasoning)

    def _format_totals(self, reply: Reply) -> Json:
        stats, seconds = reply.stats, time.monotonic() - self._started
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(seconds),
            "load_duration": nanoseconds(
                max(0, seconds - stats.prompt_seconds - stats.decode_seconds)
            ),
            "prompt_eval_count": stats.prompt_tokens,
            "prompt_eval_cached_count": stats.cached_tokens,
            "prompt_eval_duration": nanoseconds(stats.prompt_seconds),
            "eval_count": stats.generated_tokens,
            "eval_duration": nanoseconds(stats.decode_seconds),
            **results.format_statistics(reply),
        }


class _OllamaChatHandler(_OllamaHandler):
    request_body: OllamaChatBody

    def build_prompts(self, runtime: Runtime, options: RequestOptions) -> list[ChatPrompt]:
        return [self.build_chat_prompt(self.request_body.messages)]

    def format_output(self, text: str, thinking: str | None) -> Json:
        message = {"role": "assistant", "content": text}
        return {"message": message | ({"thinking": thinking} if thinking else {})}

    def final_events(self, replies: Sequence[Reply]) -> Iterator[Json]:
        if calls := list(_format_tool_calls(replies[0])):  # Ollama sends a call in one piece
            event = self.build_event(None)
            event["message"]["tool_calls"] = calls
            yield event
        yield from super().final_events(replies)

    def build_response(self, replies: Sequence[Reply]) -> Json:
        response = super().build_response(replies)
        if calls := list(_format_tool_calls(replies[0])):
            response["message"]["tool_calls"] = calls
        return response


def _format_tool_calls(reply: Reply) -> Iterator[Json]:
    for call in reply.tool_calls:
        try:
            arguments = json.loads(call.arguments)
        except ValueError:  # The reply was cut off, as its `done_reason` says.
            continue
        function = {"index": call.index, "name": call.name, "arguments": arguments}
        yield {"id": call.id, "function": function}


class _OllamaGenerateHandler(_OllamaHandler):
    request_body: OllamaGenerateBody

    def build_prompts(self, runtime: Runtime, options: RequestOptions) -> list[Prompt | ChatPrompt]:
        body = self.request_body
        if body.suffix:
            with runtime.vocabulary() as vocabulary:
                if not vocabulary.can_infill:
                    raise invalid("suffix", "this model has no fill-in-the-middle tokens")
            prefix = tokenize_plain(runtime, "prompt", body.prompt)
            suffix = tokenize_plain(runtime, "suffix", body.suffix)
            return [runtime.infill_tokens(Infill(prefix, suffix), options)]
        if body.raw:
            return [body.prompt]
        system = [OllamaMessage(role="system", content=body.system)] if body.system else []
        question = OllamaMessage(role="user", content=body.prompt, images=body.images)
        return [self.build_chat_prompt([*system, question])]

    def format_output(self, text: str, thinking: str | None) -> Json:
        return {"response": text} | ({"thinking": thinking} if thinking else {})
