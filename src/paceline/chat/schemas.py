"""What the call formats need to know of a tool's JSON Schema."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from paceline.sampling.grammars import map_schemas

JSON_TYPES = frozenset(("string", "integer", "number", "boolean", "null", "array", "object"))
_DEEPEST = 8  # a schema may refer to itself; from here on, anything goes
_OF_A_ROOT = ("$defs", "definitions", "$id")


@dataclass(frozen=True, eq=False)
class Schema:
    """A part of one, which may refer to definitions in its root."""

    keywords: Mapping[str, Any]
    root: Mapping[str, Any]
    depth: int = 0
    _parts: dict[tuple[int, int], "Schema"] = field(default_factory=dict, repr=False)
    """Shared by all, so that a definition is worked out once however many paths lead to it."""

    def part(self, keywords: Any) -> "Schema":
        if not isinstance(keywords, Mapping) or self.depth >= _DEEPEST:
            return Schema({}, self.root, self.depth + 1)
        part = self._parts.setdefault(
            (id(keywords), self.depth), Schema(keywords, self.root, self.depth + 1, self._parts)
        )
        match keywords:
            case {"$ref": str(reference)}:
                return part.part(_target(self.root, reference))
            case {"allOf": [only]}:
                return part.part(only)
        return part

    @cached_property
    def standalone(self) -> dict[str, Any]:
        """With definitions of its own for whatever it refers to."""
        if self.keywords is self.root:
            return dict(self.keywords)
        numbers: dict[str, int] = {}
        references: list[str] = []

        def rebased(keywords: dict[str, Any]) -> dict[str, Any]:
            if isinstance(reference := keywords.get("$ref"), str):
                if numbers.setdefault(reference, len(numbers)) == len(references):
                    references.append(reference)
                keywords["$ref"] = f"#/$defs/{numbers[reference]}"
            return {key: value for key, value in keywords.items() if key not in _OF_A_ROOT}

        own: dict[str, Any] = map_schemas(self.keywords, rebased)
        for number, reference in enumerate(references):  # which grow meanwhile
            target = map_schemas(_target(self.root, reference), rebased)
            own.setdefault("$defs", {})[str(number)] = target
        return own

    @cached_property
    def alternatives(self) -> list["Schema"]:
        listed = self.keywords.get("anyOf") or self.keywords.get("oneOf")
        return list(map(self.part, listed)) if isinstance(listed, list) else []

    @cached_property
    def constants(self) -> list[Any]:
        """The only values that it allows, if it lists them."""
        listed = [self.keywords["const"]] if "const" in self.keywords else self.keywords.get("enum")
        if isinstance(listed, list):
            return listed
        choices = [
            [None] if each.types == {"null"} else each.constants for each in self.alternatives
        ]
        distinct = {id(value): value for values in choices for value in values}
        return list(distinct.values()) if all(choices) else []

    @cached_property
    def types(self) -> frozenset[str]:
        match self.keywords.get("type"):
            case str(name) if name in JSON_TYPES:
                return frozenset({name})
            case list(names) if known := JSON_TYPES & set(map(str, names)):
                return known
        if self.constants:
            return frozenset(map(type_of, self.constants))
        return frozenset().union(*(each.types for each in self.alternatives)) or JSON_TYPES

    @cached_property
    def properties(self) -> dict[str, "Schema"]:
        listed = self.keywords.get("properties")
        return {k: self.part(v) for k, v in listed.items()} if isinstance(listed, Mapping) else {}

    @property
    def is_open(self) -> bool:
        """Whether it is an object whose keys the caller makes up."""
        extras = self.keywords.get("additionalProperties", "properties" not in self.keywords)
        return not self.properties and extras is not False

    def split(self, rules: Mapping[str, str]) -> tuple[list[str], list[str]]:
        """Of what belongs to each property, that of the required ones, and the rest."""
        listed = self.keywords.get("required")
        required = listed if isinstance(listed, list) else []
        return (
            [rule for key, rule in rules.items() if key in required],
            [rule for key, rule in rules.items() if key not in required],
        )


def _target(root: Mapping[str, Any], reference: str) -> Any:
    """What a JSON pointer leads to. Where it cannot be followed, anything goes."""
    document, *keys = unquote(reference).split("/")
    target: Any = root if document.endswith("#") else {}
    for key in keys:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        name = key.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, Mapping) else None
    return target if isinstance(target, Mapping) else {}


def type_of(value: Any) -> str:
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
    return "null" if value is None else names.get(type(value), "object")
