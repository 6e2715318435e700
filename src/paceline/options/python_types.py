"""Python types and functions as option values: pydantic derives their JSON Schemas."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypeVar

Parsed = TypeVar("Parsed", default=Any, covariant=True)
"""The type that a request gives as its schema, and that its `Reply.parsed` has."""


class TypeSchema(dict[str, Any]):
    """The JSON Schema of a Python type, which remembers that type for `Reply.parsed`."""

    def __init__(self, python_type: Any) -> None:
        super().__init__(_json_schema(python_type))
        self.python_type = python_type


def is_type(value: Any) -> bool:
    """Whether `value` is a class, or an annotation such as `list[Item]`."""
    return isinstance(value, type) or typing.get_origin(value) is not None


def describe_function(function: Callable[..., Any]) -> dict[str, Any]:
    """Describe a function as a tool in OpenAI's format, from its name, docstring and signature."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise ValueError("a function that is a tool needs a name; define it with def")
    parameters = _json_schema(function)
    if parameters.get("type") == "array":
        raise ValueError(f"a model passes arguments by name, which {name} does not allow")
    description = inspect.cleandoc(function.__doc__ or "")
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


class _SchemaWithoutTitles(GenerateJsonSchema):
    """Leaves out the titles of fields, which only repeat their names in a tool's prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _json_schema(described: Any) -> dict[str, Any]:
    try:
        return TypeAdapter(described).json_schema(schema_generator=_SchemaWithoutTitles)
    except (PydanticUserError, PydanticUndefinedAnnotation, NameError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise ValueError(f"pydantic cannot describe it in JSON Schema ({reason})") from None
