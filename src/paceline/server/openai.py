"""OpenAI's chat and text completions."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from paceline.engine.results import Chunk, Reply
from paceline.server import limits, shapes
from paceline.server.bodies import Body, GenerationBody
from paceline.server.completion import PromptBody, PromptExchange
from paceline.server.errors import invalid
from paceline.server.exchange import ChatExchange, Exchange
from paceline.server.json_route import JsonRoute
from paceline.server.service import Served, Service
from paceline.server.wire import Json

router = APIRouter(route_class=JsonRoute)

_ALTERNATIVES = 20


class StreamOptions(Body):
    include_usage: bool = False


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]] = Field(max_length=limits.MESSAGES)
    stream_options: StreamOptions | None = None
    continue_final_message: bool | Literal["content"] | None = None
    reasoning_control: bool = False


class TextBody(PromptBody):
    stream_options: StreamOptions | None = None
    logprobs: int | bool | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class ControlBody(Body):
    id: str
    action: Literal["reasoning_end"]


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat(body: ChatBody, service: Served) -> Response:
    return _Chat(service, body)


@router.post("/v1/chat/completions/input_tokens")
@router.post("/chat/completions/input_tokens")
async def count_chat(body: ChatBody, service: Served) -> Json:
    return {"input_tokens": await _Chat(service, body).counted()}


@router.post("/apply-template")
async def apply_template(body: ChatBody, service: Served) -> Json:
    return {"prompt": await _Chat(service, body).rendered()}


@router.post("/v1/chat/completions/control")
@router.post("/chat/completions/control")
async def control(body: ControlBody, service: Served) -> Json:
    jobs = [job for job in service.jobs if job.handle == body.id]
    constraints = [request.sampler.constraint for job in jobs for request in job.requests]
    budgets = [each.budget for each in constraints if each and each.budget]
    for budget in budgets:
        budget.interrupt()
    if budgets:
        return {"success": True}
    reason = "It has no thinking." if jobs else "No request with reasoning_control has this id."
    return {"success": False, "message": reason}


@router.post("/v1/completions")
async def text(body: TextBody, service: Served) -> Response:
    return _Text(service, body)


class _Choices(Exchange):
    """What the two have in common."""

    chunk_object: str
    whole_object: str
    stream_options: StreamOptions | None

    @abstractmethod
    def content(self, reply: Reply) -> Json:
        """What a whole choice says."""

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": shapes.BUILD,
            "choices": choices,
        }

    def event(self, index: int, finish_reason: str | None, **fields: Any) -> Json:
        choice = {"index": index, **fields, "finish_reason": finish_reason}
        return self.envelope(self.chunk_object, [choice])

    def logprobs(self, part: Chunk | Reply) -> Json | None:
        if not part.logprobs:
            return None
        return {"content": shapes.probabilities(part.logprobs, self.job.options)}

    def totals(self, replies: Sequence[Reply]) -> Json:
        usage = shapes.usage(replies, self.request_body.choices)
        return {"usage": usage, **shapes.statistics(replies[0])}

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            {
                "index": index,
                **self.content(reply),
                "logprobs": self.logprobs(reply),
                "finish_reason": reply.finish_reason,
            }
            for index, reply in enumerate(replies)
        ]
        return self.envelope(self.whole_object, choices) | self.totals(replies)

    def last_events(self, replies: Sequence[Reply]) -> Iterator[Json | str]:
        if self.stream_options and self.stream_options.include_usage:
            yield self.envelope(self.chunk_object, []) | self.totals(replies)
        yield "[DONE]"


class _Chat(_Choices, ChatExchange):
    id_prefix, chunk_object, whole_object = "chatcmpl-", "chat.completion.chunk", "chat.completion"

    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, body)
        self._body = body
        self.stream_options, self.is_controlled = body.stream_options, body.reasoning_control
        self._greeted: set[int] = set()
        self._calls: dict[int, int] = {}

    def messages(self) -> list[dict[str, Any]]:
        return self._body.messages

    def fields(self) -> Mapping[str, Any]:
        fields = dict(self._body.model_extra or {})
        if fields.get("logprobs") is True:
            fields.setdefault("top_logprobs", _ALTERNATIVES)
        if isinstance(reasoning := fields.get("reasoning"), dict):  # as OpenRouter has it
            fields = {"reasoning_effort": reasoning.get("effort"), **fields, "reasoning": None}
        if self._body.continue_final_message:
            if fields.get("add_generation_prompt"):
                raise invalid("continue_final_message", "it excludes add_generation_prompt")
            fields |= {"add_generation_prompt": True, "prefill_assistant": True}
        return fields

    def progress_events(self, index: int, extras: Json) -> Iterator[Json]:
        yield from self._greeting(index)
        yield self.event(index, None, delta={}) | extras

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if not self._body.stream:
            return
        yield from self._greeting(index)
        delta, logprobs = self._delta(index, chunk), self.logprobs(chunk)
        if delta or logprobs:
            yield self.event(index, None, delta=delta, logprobs=logprobs) | self.telemetry(chunk)
        if reply := chunk.reply:
            yield self.event(index, reply.finish_reason, delta={}) | shapes.statistics(reply)

    def _greeting(self, index: int) -> Iterable[Json]:
        if index in self._greeted:
            return ()
        self._greeted.add(index)
        return [self.event(index, None, delta={"role": "assistant", "content": None})]

    def _delta(self, index: int, chunk: Chunk) -> Json:
        if not (call := chunk.tool_call):
            texts = {"content": chunk.text, "reasoning_content": chunk.reasoning}
            return {key: text for key, text in texts.items() if text}
        piece: Json = {"index": call.index, "function": {"arguments": call.arguments}}
        if self._calls.get(index) != call.index:
            self._calls[index] = call.index
            piece |= {"id": call.id, "type": "function"}
            piece["function"]["name"] = call.name
        return {"tool_calls": [piece]}

    def content(self, reply: Reply) -> Json:
        return {"message": reply.message}


class _Text(_Choices, PromptExchange):
    id_prefix, chunk_object, whole_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, service: Service, body: TextBody) -> None:
        super().__init__(service, body)
        self._body = body
        self.stream_options = body.stream_options

    def fields(self) -> Mapping[str, Any]:
        count = self._body.logprobs
        wanted = {"logprobs": True, "top_logprobs": int(count or 0)}
        return {
            **({} if count is None or count is False else wanted),
            **(self._body.model_extra or {}),
        }

    def logprobs(self, part: Chunk | Reply) -> Json | None:
        """In llama-server's form, and beside it in the one that OpenAI has for this route."""
        if not (own := super().logprobs(part)):
            return None
        entries = part.logprobs or []
        return own | {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{t.token: t.logprob for t in entry.top_logprobs} for entry in entries],
        }

    def progress_events(self, index: int, extras: Json) -> Iterator[Json]:
        yield self.event(index, None, text="", logprobs=None) | extras

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if not self._body.stream:
            return
        if chunk.text or chunk.logprobs:
            event = self.event(index, None, text=chunk.text, logprobs=self.logprobs(chunk))
            yield event | self.telemetry(chunk)
        if reply := chunk.reply:
            event = self.event(index, reply.finish_reason, text="", logprobs=None)
            yield event | shapes.statistics(reply)

    def content(self, reply: Reply) -> Json:
        return {"text": reply.text}
