"""Stores Responses API results in memory, for `previous_response_id` and `item_reference`."""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from paceline.server.wire import Json

_Kind: TypeAlias = Literal["response", "conversation", "content", "item"]
_ENTRY_OVERHEAD_BYTES = 400  # an estimate of Python's memory for a key and its dict entry


class ResponseStore:
    """A thread-safe LRU cache of one API key's Responses API results, as encoded JSON.

    A conversation is a list of digests, and each item's content is stored once under its digest, so
    the history that every turn repeats takes memory only once. The methods take a cache `scope`,
    which keeps requests with different `cache_salt` values apart.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._entries: OrderedDict[tuple[str, _Kind, str], bytes] = OrderedDict()
        self._lock = threading.RLock()
        self.size_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def add(self, scope: str, response: Json, input_items: Sequence[Json]) -> None:
        """Store a response with the whole input that led to it."""
        digests = []
        for content in map(_encode, [*input_items, *response["output"]]):
            digests.append(hashlib.sha256(content).hexdigest())
            self._put(scope, "content", digests[-1], content)
        self._put(scope, "conversation", response["id"], _encode(digests))
        self._put(scope, "response", response["id"], _encode(response))
        self.add_items(scope, response["output"])

    def add_items(self, scope: str, items: Iterable[Json]) -> None:
        """Store output items, so that a later request can refer to each by its id."""
        for item in items:
            self._put(scope, "item", item["id"], _encode(item))

    def get_response(self, scope: str, response_id: str) -> bytes | None:
        return self._get(scope, "response", response_id)

    def get_item(self, scope: str, item_id: str) -> bytes | None:
        return self._get(scope, "item", item_id)

    def get_conversation(self, scope: str, response_id: str) -> list[bytes] | None:
        """Return a response's input and output items, or None if any has been evicted."""
        if (listed := self._get(scope, "conversation", response_id)) is None:
            return None
        contents = [self._get(scope, "content", digest) for digest in json.loads(listed)]
        found = [content for content in contents if content is not None]
        return found if len(found) == len(contents) else None

    def delete(self, scope: str, response_id: str) -> bool:
        """Delete a response and its output items, and return whether it was stored.

        Later responses that continued it keep their own conversations.
        """
        self._pop(scope, "conversation", response_id)
        if (response := self._pop(scope, "response", response_id)) is None:
            return False
        for item in json.loads(response)["output"]:
            self._pop(scope, "item", item["id"])
        return True

    def _get(self, scope: str, kind: _Kind, name: str) -> bytes | None:
        key = (scope, kind, name)
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def _put(self, scope: str, kind: _Kind, name: str, data: bytes) -> None:
        if len(data) + _ENTRY_OVERHEAD_BYTES > self._capacity_bytes:
            return
        with self._lock:
            self._pop(scope, kind, name)
            self._entries[scope, kind, name] = data
            self.size_bytes += len(data) + _ENTRY_OVERHEAD_BYTES
            while self.size_bytes > self._capacity_bytes:
                self._pop(*next(iter(self._entries)))

    def _pop(self, scope: str, kind: _Kind, name: str) -> bytes | None:
        with self._lock:
            if (data := self._entries.pop((scope, kind, name), None)) is not None:
                self.size_bytes -= len(data) + _ENTRY_OVERHEAD_BYTES
            return data


def _encode(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
