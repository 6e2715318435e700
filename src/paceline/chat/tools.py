"""Checking the tools of a request, and what it wants done with them."""

import json
import logging
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from paceline.chat.scanner import NAME
from paceline.chat.schemas import Schema
from paceline.errors import OptionError
from paceline.options.chat import ChatOptions
from paceline.sampling.grammars import Grammar, fault_of, json_rule, map_schemas

logger = logging.getLogger(__name__)

_STRUCTURE = {
    *("type", "properties", "required", "items", "enum", "const", "anyOf", "oneOf"),
    *("$ref", "$defs", "definitions", "additionalProperties"),
}


class Tools(NamedTuple):
    definitions: list[dict[str, Any]]
    """With all the keys that templates count on."""
    callable: dict[str, Schema]
    must_call: bool
    is_named: bool
    unenforced: tuple[str, ...] = ()
    """The keywords of their schemas that no grammar can enforce, each with its tool and path."""


def checked_tools(options: ChatOptions) -> Tools:
    functions = [_function(tool, f"tools[{index}]") for index, tool in enumerate(options.tools)]
    by_name = {function["name"]: function for function in functions}
    if len(by_name) < len(functions):
        raise OptionError("Invalid tools: two have the same name.")
    match choice := options.tool_choice:
        case "none":
            allowed = []
        case "required" if not functions:
            raise OptionError("Invalid tool_choice 'required': there are no tools.")
        case "auto" | "required":
            allowed = functions
        case {"function": {"name": str(name)}}:
            if name not in by_name:
                raise OptionError(f"Invalid tool_choice: there is no tool {name!r:.80}.")
            allowed = [by_name[name]]
        case _:
            raise OptionError(
                "Invalid tool_choice: it should be auto, none, required or "
                '{"type": "function", "function": {"name": ...}}.'
            )
    return Tools(
        [{"type": "function", "function": function} for function in functions],
        {function["name"]: _schema(function) for function in allowed},
        must_call=choice not in ("auto", "none"),
        is_named=not isinstance(choice, str),
    )


def _function(tool: Mapping[str, Any], where: str) -> dict[str, Any]:
    given = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(given, Mapping):
        raise OptionError(f'Invalid {where}: it should be {{"type": "function", "function": ...}}.')
    function = {key: value for key, value in given.items() if value is not None}
    function.pop("defer_loading", None)
    if not isinstance(function.get("name"), str) or not re.fullmatch(NAME, function["name"]):
        raise OptionError(f"Invalid {where}: its name should be 1 to 128 of A-Z a-z 0-9 _ . : / -")
    if not isinstance(function.setdefault("description", ""), str):
        raise OptionError(f"Invalid {where}: its description should be a string.")
    parameters = function.get("parameters", {})
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise OptionError(f"Invalid {where}: its parameters should be the schema of an object.")
    function["parameters"] = {"type": "object", **(parameters or {"properties": {}})}
    return function


def _schema(function: Mapping[str, Any]) -> Schema:
    try:
        source = json.dumps(function["parameters"], allow_nan=False)
    except (TypeError, ValueError) as error:
        raise OptionError(f"Invalid tools: {function['name']} is not JSON ({error}).") from None
    keywords = json.loads(_enforceable(function["name"], source))
    return Schema(keywords, keywords).part(keywords)


@lru_cache(maxsize=512)  # an agent sends the same tools with every turn
def _enforceable(name: str, source: str) -> str:
    """The schema, or just its structure if it asks for what no grammar can hold."""
    schema = json.loads(source)
    if not (fault := _fault(schema)):
        return source
    plain = map_schemas(schema, lambda part: {k: v for k, v in part.items() if k in _STRUCTURE})
    if _fault(plain):
        raise OptionError(f"Invalid tools: the parameters of {name} are faulty ({fault}).")
    logger.warning("Only the types of the tool %s are enforced: %s.", name, fault)
    return json.dumps(plain)


def _fault(schema: Mapping[str, Any]) -> str | None:
    return fault_of(Grammar("tools", f"start: {json_rule(schema, lenient=True)}"))
