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
    parameters = _json_schema(function if is_type(function) else _with_only_parameters(function))
    if parameters.get("type") == "array":
        raise ValueError(f"a model passes arguments by name, which {name} does not allow")
    description = inspect.cleandoc(function.__doc__ or "")
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def _with_only_parameters(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a plain function with the parameters of `function`, and their annotations evaluated.

    Pydantic cannot read decorated functions or the postponed annotations of methods, and would
    evaluate the return type, which is often imported only for type checkers.
    """

    def plain() -> None: ...

    signature = inspect.signature(function).replace(return_annotation=inspect.Signature.empty)
    vars(plain)["__signature__"] = signature
    parameters = signature.parameters.values()
    plain.__annotations__ = {
        p.name: p.annotation for p in parameters if p.annotation is not p.empty
    }
    names = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        plain.__annotations__ = typing.get_type_hints(plain, names, include_extras=True)
    except NameError as error:
        raise ValueError(f"an annotation of {function.__name__} fails ({error})") from None
    return plain


class _SchemaGenerator(GenerateJsonSchema):
    """Pydantic's JSON Schemas, adjusted for a model to follow."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title only repeats the field's name, in a tool's prompt.

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        # The alternative to the number is a string, which would admit any text.
        described = super().decimal_schema(schema)
        return next(
            (each for each in described.get("anyOf", ()) if each["type"] == "number"), described
        )


def _json_schema(described: Any) -> dict[str, Any]:
    try:
        return TypeAdapter(described).json_schema(schema_generator=_SchemaGenerator)
    except (PydanticUserError, PydanticUndefinedAnnotation, NameError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise ValueError(f"pydantic cannot describe it in JSON Schema ({reason})") from None
