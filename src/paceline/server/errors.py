"""HTTP errors in llama-server's format, with the additions that other protocols' clients need."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from paceline.errors import (
    CacheError,
    DeadEndError,
    OptionError,
    PacelineError,
    PromptError,
    PromptTooLongError,
)
from paceline.runtime.embedding.inputs import InputTooLongError
from paceline.server.wire import Json, JsonResponse

logger = logging.getLogger(__name__)

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
_CONTEXT_OVERFLOW = "exceed_context_size_error"
# Path endings, since --api-prefix may come before them.
_OPENAI_PATHS = ("/chat/completions", "/v1/completions", "/responses")
_ANTHROPIC_PATHS = ("/v1/messages", "/v1/messages/count_tokens")
_OLLAMA_PATH = re.compile(
    r"/api/(chat|generate|embed|embeddings|tags|show|ps|version|pull|push|create|copy|delete"
    r"|blobs/[^/]*)$"
)


class HttpError(Exception):
    """An error to send to the client. `details` are further fields of the JSON `error` object."""

    def __init__(
        self, status: int, message: str, headers: Mapping[str, str] | None = None, **details: Any
    ) -> None:
        super().__init__(message)
        self.status = status
        self._headers = {"Retry-After": "1"} if status == 503 else headers
        error_type = _ERROR_TYPES.get(status, "invalid_request_error")
        self._fields = {"code": status, "message": message, "type": error_type, **details}

    @classmethod
    def from_exception(cls, error: Exception) -> "HttpError":
        """Convert an exception to an HTTP error. The server's own faults are logged as 500s."""
        match error:
            case HttpError():
                return error
            case InputTooLongError():
                return cls(400, str(error), type=_CONTEXT_OVERFLOW)
            case PromptTooLongError():
                tokens, size = error.prompt_tokens, error.ctx_size
                # Anthropic's agents compact their history when they see "prompt is too long".
                message = (
                    f"The prompt is too long: {tokens} tokens > {size - 1} maximum, which leaves "
                    "no room for a reply. Shorten it or raise --ctx-size."
                )
                return cls(400, message, type=_CONTEXT_OVERFLOW, n_prompt_tokens=tokens, n_ctx=size)
            case OptionError() | PromptError() | DeadEndError() | CacheError():
                return cls(400, str(error))
            case RequestValidationError():
                return _convert_validation_errors(error.errors())
            case HTTPException():
                return cls(error.status_code, f"{error.detail}.", error.headers)
        is_expected = isinstance(error, PacelineError)
        logger.error("A request failed: %r", error, exc_info=not is_expected)
        return cls(500, str(error) if is_expected else "The server failed; its log says why.")

    @property
    def is_context_overflow(self) -> bool:
        return bool(self._fields["type"] == _CONTEXT_OVERFLOW)

    def to_json(self, path: str) -> Json:
        """Format the error for the protocol to which the URL `path` belongs."""
        if _OLLAMA_PATH.search(path):
            return {"error": str(self)}
        if path.endswith(_ANTHROPIC_PATHS):
            return {"type": "error", "error": self._fields}
        if path.endswith(_OPENAI_PATHS) and self.is_context_overflow:
            # OpenAI's agents compact their history when they see this code.
            return {"error": self._fields | {"code": "context_length_exceeded"}}
        return {"error": self._fields}

    def to_response(self, path: str) -> Response:
        return JsonResponse(self.to_json(path), self.status, self._headers)


def invalid(field: str, reason: str) -> HttpError:
    """Make the 400 error "Invalid FIELD: REASON." for a bad field of a request."""
    return HttpError(400, f"Invalid {field}: {reason.rstrip('.')}.")


def route_disabled(flag: str) -> HttpError:
    """Make the 501 error for a route that works only if the server was started with `flag`."""
    return HttpError(501, f"This route is switched off; start the server with {flag}.")


def queue_full() -> HttpError:
    return HttpError(503, "The queue is full; try again shortly.")


def shutting_down() -> HttpError:
    return HttpError(503, "The server is shutting down.")


def format_location(location: Sequence[str | int]) -> str:
    """Format the path to a field of a JSON request body, such as `messages[0].content`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in location)
    return "".join(steps).removeprefix(".") or "body"


def _convert_validation_errors(problems: Sequence[Mapping[str, Any]]) -> HttpError:
    # Pydantic reports a problem for each member of a union. The client most likely meant the
    # member whose validation went deepest.
    problem = max(problems, key=lambda each: len(each["loc"]))
    field = format_location([step for step in problem["loc"][1:] if not _is_type_name(step)])
    if problem["type"] == "missing":
        return invalid(field, "it is missing")
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1)
    return invalid(field, reason)


def _is_type_name(step: str | int) -> bool:
    """Whether `step`, from a pydantic error's field path, names a type of a union, not a field."""
    return isinstance(step, str) and ("[" in step or step in ("str", "int", "bool"))
