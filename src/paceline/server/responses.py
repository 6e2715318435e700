"""OpenAI's Responses API."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastapi import APIRouter, Response

from paceline.chat.messages import arguments_object
from paceline.engine.results import Chunk, Reply
from paceline.server.blocks import Block, BlockExchange
from paceline.server.errors import HttpError
from paceline.server.json_route import JsonRoute
from paceline.server.responses_input import ResponsesBody, chat_fields, chat_messages, flat_tools
from paceline.server.service import Served, Service
from paceline.server.wire import Json

router = APIRouter(route_class=JsonRoute)

# For each type of item: its id's prefix, its events' name, and the field that they complete.
_ITEMS = {
    "reasoning": ("rs_", "reasoning_text", "text"),
    "message": ("msg_", "output_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}


@router.post("/v1/responses")
@router.post("/responses")
async def responses(body: ResponsesBody, service: Served) -> Response:
    return _Responses(service, body)


@router.post("/v1/responses/input_tokens")
@router.post("/responses/input_tokens")
async def count_responses(body: ResponsesBody, service: Served) -> Json:
    count = await _Responses(service, body).counted()
    return {"object": "response.input_tokens", "input_tokens": count}


class _Responses(BlockExchange):
    id_prefix = "resp_"

    def __init__(self, service: Service, body: ResponsesBody) -> None:
        super().__init__(service, body)
        self._body = body
        self._tools = flat_tools(body)
        self._sequence = itertools.count()
        self._items: list[Json] = []
        self._tokens = self._reasoning_tokens = 0

    def messages(self) -> list[dict[str, Any]]:
        return chat_messages(self._body, self.sees_images)

    def fields(self) -> Mapping[str, Any]:
        return chat_fields(self._body, self._tools)

    def started(self, chunk: Chunk | None) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response(None))

    def progress_events(self, index: int, extras: Json) -> Iterator[Json]:
        yield self._event("in_progress", response=self._response(None), **extras)

    def ping_events(self) -> Iterator[Json]:
        yield from self.first_events(None)
        yield from self.progress_events(0, {})

    def failure_events(self, error: HttpError) -> Iterator[Json]:
        cause = {"code": "server_error", "message": str(error)}
        response = self._response(None) | {"status": "failed", "error": cause}
        yield self._event("failed", response=response) | error.body

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        self._tokens += len(chunk.token_ids)
        if chunk.reasoning:
            self._reasoning_tokens = self._tokens
        return super().events(index, chunk)

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        empty = item if block.call else {**item, "content": []}
        yield self._event("output_item.added", output_index=block.index, item=empty)
        if not block.call:
            yield self._about(block, "content_part.added", part=item["content"][0])

    def grown(self, block: Block, text: str, chunk: Chunk) -> Iterator[Json]:
        if (kind := self._kind(block)) != "custom_tool_call":  # which has to be unwrapped first
            yield self._about(block, f"{_ITEMS[kind][1]}.delta", delta=text) | self.telemetry(chunk)

    def closed(self, block: Block, reply: Reply | None) -> Iterator[Json]:
        item = self._item(block, _status(reply) if reply else "completed")
        self._items.append(item)
        _, name, field = _ITEMS[item["type"]]
        if item["type"] == "custom_tool_call":
            yield self._about(block, f"{name}.delta", delta=item[field])
        yield self._about(block, f"{name}.done", **{field: item.get(field, block.text)})
        if not block.call:
            yield self._about(block, "content_part.done", part=item["content"][0])
        yield self._event("output_item.done", output_index=block.index, item=item)

    def last_events(self, replies: Sequence[Reply]) -> Iterator[Json]:
        (reply,) = replies
        response = self._response(reply)
        yield self._event(response["status"], response=response, timings=reply.stats.timings)

    def whole(self, replies: Sequence[Reply]) -> Json:
        return self._response(replies[0]) | {"timings": replies[0].stats.timings}

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence), **fields}

    def _about(self, block: Block, name: str, **fields: Any) -> Json:
        place: Json = {} if block.call else {"content_index": 0}
        if name.startswith("output_text"):
            place["logprobs"] = []
        item_id = _ITEMS[self._kind(block)][0] + block.id
        return self._event(name, item_id=item_id, output_index=block.index, **place, **fields)

    def _kind(self, block: Block) -> str:
        if not block.call:
            return "reasoning" if block.kind == "reasoning" else "message"
        origin = self._tools.get(block.call.name)
        return "custom_tool_call" if origin and origin.tool.type == "custom" else "function_call"

    def _item(self, block: Block, status: str) -> Json:
        kind = self._kind(block)
        item: Json = {"type": kind, "id": _ITEMS[kind][0] + block.id, "status": status}
        if kind == "reasoning":
            return item | {
                "summary": [],
                "content": [{"type": "reasoning_text", "text": block.text}],
            }
        if not (call := block.call):
            part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
            return item | {"role": "assistant", "content": [part]}
        item |= {"call_id": call.id, "name": call.name}
        if (origin := self._tools.get(call.name)) and origin.namespace:
            item |= {"namespace": origin.namespace, "name": origin.tool.name}
        if kind == "function_call":
            return item | {"arguments": block.text}
        return item | {"input": arguments_object(block.text).get("input", block.text)}

    def _response(self, reply: Reply | None) -> Json:
        body, status = self._body, _status(reply) if reply else "in_progress"
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": list(self._items),
            "usage": self._usage(reply) if reply else None,
            "parallel_tool_calls": self.job.options.parallel_tool_calls is not False,
            "tool_choice": "auto",
            "tools": [],
            **body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True),
        }

    def _usage(self, reply: Reply) -> Json:
        stats = reply.stats
        return {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        }


def _status(reply: Reply) -> str:
    return "incomplete" if reply.finish_reason == "length" else "completed"
