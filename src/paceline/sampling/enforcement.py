"""Reducing a JSON Schema to what llguidance enforces, with a note for each keyword that is lost.

This runs in a worker. The result has no annotations, and its references all have the form
`#/$defs/N`. A part that has moved, such as a definition, has its original path as `$comment`.
"""

import json
import math
import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from llguidance import LLMatcher, LLTokenizer

from paceline.sampling.json_schema import (
    FROM_NAMES,
    JSON_TYPES,
    NAMED_SCHEMAS,
    SCHEMAS,
    child_path,
    has_right_shape,
    json_rule,
    written_as,
)
from paceline.sampling.one_of import make_exclusive
from paceline.sampling.references import References
from paceline.sampling.worker import GrammarError
from paceline.sampling.worker_matcher import LIMITS, fault_of

Part: TypeAlias = dict[str, Any]

_STRUCTURE = {*SCHEMAS, "properties", "required", "type", "enum", "const", "$ref"}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_SUPPORTED = {
    *(*_STRUCTURE, *_BOUNDS, "multipleOf", "minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "patternProperties", "minProperties", "maxProperties"),
}
# A keyword that is in neither set restricts nothing.
_UNSUPPORTED = {
    *("not", "then", "else", "uniqueItems", "contains", "propertyNames", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
}
# Those that JSON Schema defines. Any other format, such as pydantic's "path", only annotates.
_FORMATS = (
    *("date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
    *("ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uuid", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
)
_EXACT_INTEGERS = 2**53  # llguidance reads every number as a double
_REGEX_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


class Reduced(NamedTuple):
    source: str
    unenforced: tuple[str, ...]


def reduce_reply_schema(source: str) -> Reduced:
    """Raises GrammarError for an unknown type, a reference to nothing, or a contradiction."""
    return _Reducer(json.loads(source), is_tolerant=False).reduced()


def reduce_tool_schema(source: str) -> Reduced:
    """Such mistakes are dropped and noted, like all that cannot be enforced."""
    return _Reducer(json.loads(source), is_tolerant=True).reduced()


class _Reducer:
    def __init__(self, root: Part, *, is_tolerant: bool) -> None:
        self._is_tolerant = is_tolerant
        self._references = References(root)
        self._notes: dict[str, None] = {}
        self._parts: list[tuple[Part, str]] = []
        self._numbers: dict[int, int] = {}
        self._targets: list[tuple[Any, str]] = []
        self._definitions: dict[str, Any] = {}
        self._root = self._part(root, "#")
        for number, (target, path) in enumerate(self._targets):  # which grow meanwhile
            self._definitions[f"#/$defs/{number}"] = definition = self._part(target, path)
            if isinstance(definition, dict):
                definition["$comment"] = path

    def reduced(self) -> Reduced:
        self._cut_loops()
        for part, path in self._parts:
            if "oneOf" in part and not make_exclusive(part, self._definitions):
                self._note("oneOf", path, "a value may fit several alternatives")
        for simplify in (self._drop_rejected_keywords, self._keep_structure, None):
            if not (fault := _fault(self._trial())):
                return Reduced(json.dumps(self._schema()), tuple(self._notes))
            if not simplify or self._is_to_be_refused(fault):
                break
            for part, path in self._parts:
                simplify(part, path)
        raise GrammarError(fault)

    def _schema(self) -> Part:
        root = self._root if isinstance(self._root, dict) else {"allOf": [self._root]}
        definitions = {str(index): each for index, each in enumerate(self._definitions.values())}
        return {**root, "$defs": definitions} if definitions else root

    def _trial(self) -> Part:
        """The schema to compile. Some call formats compile each part of a tool's on its own, so
        there even an optional property must have a value that fits."""
        schema = self._schema()
        if not self._is_tolerant:
            return schema
        parts = [part for part, _ in self._parts]
        every = {"type": "array", "prefixItems": [self._root, *parts], "minItems": len(parts) + 1}
        return every | {"$defs": schema.get("$defs", {})}

    def _note(self, keyword: str, path: str, detail: str = "") -> None:
        self._notes[f"{keyword} at {path}" + (f" ({detail})" if detail else "")] = None

    def _mistake(self, keyword: str, path: str, detail: str) -> None:
        if not self._is_tolerant:
            raise GrammarError(f"{keyword} at {path} {detail}")
        self._note(keyword, path, f"it {detail}")

    def _is_to_be_refused(self, fault: str) -> bool:
        return not self._is_tolerant and "nsatisfiable" in fault

    def _part(self, given: Any, path: str) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            self._mistake("the value", path, "is no schema")
            return {}
        if given.get("not") in ({}, True):
            return False
        part: Part = {}
        for keyword, value in _restrictions(given):
            if keyword in _UNSUPPORTED:
                if keyword != "propertyNames":
                    self._note(keyword, path)
            elif not has_right_shape(keyword, value):
                self._note(keyword, path, "it is malformed")
            elif keyword == "type" and not _are_types(value):
                self._mistake(keyword, path, "is not a type of JSON")
            elif keyword == "$ref":
                part |= self._reference(given, path)
            else:
                part[keyword] = self._value(keyword, value, path)
        if "propertyNames" in given and not self._restrict_names(
            part, given["propertyNames"], path
        ):
            self._note("propertyNames", path)
        if _keys_may_repeat(part):
            self._note("minProperties", path, "a key may be repeated")
        self._parts.append((part, path))
        return part

    def _value(self, keyword: str, value: Any, path: str) -> Any:
        inner = child_path(path, keyword)
        if keyword in NAMED_SCHEMAS:
            return {key: self._part(each, child_path(inner, key)) for key, each in value.items()}
        if keyword in SCHEMAS and isinstance(value, list):
            return [self._part(each, child_path(inner, i)) for i, each in enumerate(value)]
        if keyword in SCHEMAS:
            return self._part(value, inner)
        if keyword in ("const", "enum") and _has_large_integer(value):
            self._note(keyword, path, "an integer of over 53 bits may be rounded")
        if keyword in _BOUNDS and _has_large_integer(value) and isinstance(value, int):
            return _exact_bound(value, _BOUNDS[keyword])
        return value

    def _reference(self, given: Part, path: str) -> Part:
        if not (found := self._references.target(given)):
            self._mistake("$ref", path, "leads to nothing in this schema")
            return {}
        if self._numbers.setdefault(id(found[0]), len(self._targets)) == len(self._targets):
            self._targets.append(found)
        return {"$ref": f"#/$defs/{self._numbers[id(found[0])]}"}

    def _cut_loops(self) -> None:
        """No value fits a reference that leads only back to itself."""
        visited: dict[int, int] = {}
        for walk, part in enumerate(self._definitions.values()):
            while isinstance(part, dict) and "$ref" in part and id(part) not in visited:
                visited[id(part)] = walk
                part = self._definitions[part["$ref"]]
            if visited.get(id(part)) == walk:
                self._mistake("$ref", part["$comment"], "leads only to itself")
                del part["$ref"]

    def _restrict_names(self, part: Part, names: Any, path: str) -> bool:
        """Say the same by `properties` or `patternProperties`, or return False."""
        if isinstance(names, dict) and isinstance(names.get("$ref"), str):
            found = self._references.target(names)
            is_alone = len(dict(_restrictions(names))) == 1
            names = found[0] if found and is_alone else None
        if not isinstance(names, dict):
            return names is True
        wanted = {k: v for k, v in _restrictions(names) if (k, v) != ("type", "string")}
        if not wanted or part.get("properties") or "patternProperties" in part:
            return not wanted
        values, required = part.get("additionalProperties", {}), part.get("required", [])
        if isinstance(values, dict):
            values["$comment"] = child_path(path, "additionalProperties")
        match wanted:
            case {"enum": list(keys), **others} if not others:
                part["properties"] = {key: values for key in keys if isinstance(key, str)}
            case {"const": str(key), **others} if not others:
                part["properties"] = {key: values}
            case _ if not required and (pattern := _name_pattern(wanted)):
                part |= {"patternProperties": {pattern: values}, FROM_NAMES: True}
            case _:
                return False
        part["additionalProperties"] = False
        return True

    def _drop_rejected_keywords(self, part: Part, path: str) -> None:
        """Offer llguidance a part's keywords one by one, and keep those that it takes."""

        def is_rejected(keywords: Part) -> bool:
            fault = _fault(_without_subschemas(keywords))
            return bool(fault) and not self._is_to_be_refused(fault)

        if not is_rejected(part):
            return
        kept: Part = {}
        for keyword in sorted(part, key=lambda each: each not in _STRUCTURE):
            value = part[keyword]
            if not is_rejected(kept | {keyword: value}):
                kept[keyword] = value
            elif keyword == "pattern" and not is_rejected(kept | {keyword: _no_lookarounds(value)}):
                kept[keyword] = part[keyword] = _no_lookarounds(value)
                self._note(keyword, path, "its lookarounds")
            else:
                self._drop(part, keyword, path)

    def _keep_structure(self, part: Part, path: str) -> None:
        """For what is rejected only in combination with other parts."""
        keywords = [each for each in part if each in _SUPPORTED]
        kept = {"$ref"} if "$ref" in part else _STRUCTURE - {"allOf"}
        if len(keywords) > 1:
            kept = kept - {"anyOf", "oneOf"}
        for keyword in keywords:
            if keyword not in kept:
                self._drop(part, keyword, path)

    def _drop(self, part: Part, keyword: str, path: str) -> None:
        value = part.pop(keyword)
        if keyword == "patternProperties":  # the keys that it allowed must stay allowed
            part["additionalProperties"] = (
                next(iter(value.values())) if FROM_NAMES in part else True
            )
        self._note(written_as(part, keyword), path)


def _restrictions(given: Part) -> Iterator[tuple[str, Any]]:
    """The keywords that can rule out a value, as the latest draft of JSON Schema spells them."""
    is_tuple = isinstance(given.get("items"), list)
    renamed = {"items": "prefixItems", "additionalItems": "items"} if is_tuple else {}
    for written, value in given.items():
        keyword = renamed.get(written, written)
        if keyword in _SUPPORTED | _UNSUPPORTED and not _is_idle(keyword, value, given):
            yield keyword, value


def _is_idle(keyword: str, value: Any, given: Part) -> bool:
    """Whether a keyword that could restrict a value does not, with this setting."""
    if value is None:
        return keyword != "const"
    if keyword in _BOUNDS and isinstance(value, float):
        return value * _BOUNDS[keyword] >= sys.float_info.max
    match keyword:
        case "format":
            return value not in _FORMATS
        case "uniqueItems":
            return not value or given.get("maxItems") in (0, 1)
        case "not":
            return value is False
        case "then" | "else" if "if" not in given:
            return True
        case "unevaluatedProperties" if "additionalProperties" in given:
            return True
        case "unevaluatedItems" if isinstance(given.get("items"), dict | bool):
            return True
    return keyword in _UNSUPPORTED - {"contains"} and value in ({}, True)


def _are_types(value: str | list[str]) -> bool:
    return bool(value) and JSON_TYPES.issuperset([value] if isinstance(value, str) else value)


def _keys_may_repeat(part: Part) -> bool:
    """Whether `minProperties` counts keys that the model makes up, and may make up twice."""
    least = part.get("minProperties")
    has_free_keys = part.get("additionalProperties") is not False or "patternProperties" in part
    return has_free_keys and isinstance(least, int) and least > len(part.get("required", ())) + 1


def _name_pattern(wanted: Part) -> str | None:
    match wanted:
        case {"pattern": str(pattern), **others} if not others:
            return pattern
        case _ if wanted.keys() <= {"minLength", "maxLength"}:
            return rf"^[\s\S]{{{wanted.get('minLength', 0)},{wanted.get('maxLength', '')}}}$"
    return None


def _has_large_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_large_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT_INTEGERS


def _exact_bound(bound: int, outward: int) -> int:
    """A bound just inside this one that is both a double and a 64-bit integer, such as int64's."""
    if abs(bound) > 2**64:
        return bound
    return int(math.nextafter(max(-(2**63), min(bound, 2**63)), -outward * math.inf))


def _no_lookarounds(pattern: Any) -> Any:
    """A pattern that matches all that this one does, and more."""
    kept, depth = [], 0
    for token in _REGEX_TOKEN.findall(pattern) if isinstance(pattern, str) else ():
        if depth or token.startswith("(?"):
            depth += token.startswith("(") - (token == ")")
            kept.append("" if depth else "(?:)")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept) if isinstance(pattern, str) else pattern


def _without_subschemas(part: Part) -> Part:
    own = {key: value for key, value in part.items() if key not in {*SCHEMAS, "$ref"}}
    named = {key: dict.fromkeys(part[key], True) for key in NAMED_SCHEMAS if key in part}
    return own | named | {"additionalProperties": True}


def _fault(schema: Part) -> str:
    """llguidance's objection to a schema, if it has one."""
    grammar = json.dumps({"grammars": [{"lark_grammar": f"start: {json_rule(schema)}"}]})
    return fault_of(LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=LIMITS))


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])
