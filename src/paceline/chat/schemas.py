"""What the call formats need to know of a tool's JSON Schema."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline.sampling.grammars import map_schemas

JSON_TYPES = frozenset(("string", "integer", "number", "boolean", "null", "array", "object"))
_DEEPEST = 8  # a schema may refer to itself; from here on, anything goes


class Schema(NamedTuple):
    """A part of one, which may refer to definitions in its root."""

    keywords: Mapping[str, Any]
    root: Mapping[str, Any]
    depth: int = 0

    def part(self, keywords: Any) -> "Schema":
        if not isinstance(keywords, Mapping) or self.depth >= _DEEPEST:
            return Schema({}, self.root, self.depth + 1)
        part = Schema(keywords, self.root, self.depth + 1)
        match keywords:
            case {"$ref": str(reference)}:
                target: Any = self.root
                for key in reference.split("/")[1:]:
                    target = target.get(key) if isinstance(target, Mapping) else None
                return part.part(target)
            case {"allOf": [only]}:
                return part.part(only)
        return part

    @property
    def standalone(self) -> dict[str, Any]:
        """With the root among its definitions, if it refers to anything."""
        if self.keywords is self.root or '"$ref"' not in json.dumps(self.keywords):
            return dict(self.keywords)
        own, root = (map_schemas(each, _rebased) for each in (self.keywords, self.root))
        return {**own, "$defs": {"root": root}}

    @property
    def alternatives(self) -> list["Schema"]:
        listed = self.keywords.get("anyOf") or self.keywords.get("oneOf")
        return list(map(self.part, listed)) if isinstance(listed, list) else []

    @property
    def constants(self) -> list[Any]:
        """The only values that it allows, if it lists them."""
        listed = [self.keywords["const"]] if "const" in self.keywords else self.keywords.get("enum")
        if isinstance(listed, list):
            return listed
        choices = [
            [None] if each.types == {"null"} else each.constants for each in self.alternatives
        ]
        return [value for values in choices for value in values] if all(choices) else []

    @property
    def types(self) -> frozenset[str]:
        match self.keywords.get("type"):
            case str(name):
                return JSON_TYPES & {name}
            case list(names):
                return JSON_TYPES & set(map(str, names))
        if self.constants:
            return frozenset(map(type_of, self.constants))
        return frozenset().union(*(each.types for each in self.alternatives)) or JSON_TYPES

    @property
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


def _rebased(keywords: dict[str, Any]) -> dict[str, Any]:
    match keywords:
        case {"$ref": str(reference)} if reference.startswith("#"):
            return keywords | {"$ref": f"#/$defs/root{reference[1:]}"}
    return keywords


def type_of(value: Any) -> str:
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
    return "null" if value is None else names.get(type(value), "object")
