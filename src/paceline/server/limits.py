"""The most that one request may bring."""

import json
from typing import Any

from paceline.server.errors import invalid

BODY_BYTES = 32 << 20
NESTING = 64
VALUES = 2_000_000
CONTAINERS = 100_000
MESSAGES = 20_000
TOP_LOGPROBS = 256
NAME_CHARACTERS = 256
# The most items, and the most characters: of the text, or of an object when written as JSON.
FIELD_SIZES = {
    "stop": (256, 1 << 16),
    "logit_bias": (1 << 16, 1 << 21),
    "tools": (512, 1 << 21),
    "reasoning_budget_message": (1, 1 << 12),
    **dict.fromkeys(("grammar", "regex", "json_schema", "response_format"), (1, 1 << 18)),
}


def check_size(field: str, value: Any) -> None:
    items, characters = FIELD_SIZES[field]
    if items > 1 and isinstance(value, list | dict) and len(value) > items:
        raise invalid(field, f"it has more than {items:,} items")
    if _characters(value) > characters:
        raise invalid(field, f"it has more than {characters:,} characters")


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return sum(map(len, value))
    return len(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
