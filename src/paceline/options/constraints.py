"""The request options of structured output: JSON schemas, grammars and regular expressions."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from paceline.options.base import Accepts, Options, option
from paceline.options.python_types import TypeSchema, is_type

_TRIGGER_TYPES = ("token", "word", "pattern", "pattern_full")  # in the order of their numbers

_Schema = Annotated[Mapping[str, Any] | None, Accepts("Mapping[str, Any] | type[Parsed]")]


class Trigger(BaseModel, frozen=True, defer_build=True):
    """A token, word or pattern whose appearance in the reply starts a lazy grammar."""

    type: Literal["token", "word", "pattern", "pattern_full"] = "word"
    value: str = Field(min_length=1, max_length=1024)

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, trigger: Any) -> Any:
        """Parse a grammar trigger given as a plain word, or with llama-server's numeric `type`."""
        match trigger:
            case str():
                return {"value": trigger}
            case {"type": int(number)} if 0 <= number < len(_TRIGGER_TYPES):
                return {**trigger, "type": _TRIGGER_TYPES[number]}
        return trigger


class ConstraintOptions(Options):
    topic = "Structured output"

    json_schema: _Schema = option(
        None,
        "The reply must be JSON that fits this JSON Schema, or in Python this pydantic model.",
        "-j",
        env=False,
    )
    grammar: str = option(
        "", "The reply must fit this grammar, written in GBNF or Lark.", env=False
    )
    regex: str = option("", "The reply must match this regular expression.", env=False)
    response_format: _Schema = option(
        None, "Ask for JSON as OpenAI's API does, with a type and optionally a schema.", flag=False
    )
    grammar_lazy: bool = option(
        False,
        "Apply the grammar only once the reply contains one of the grammar_triggers.",
        flag=False,
    )
    grammar_triggers: Annotated[
        tuple[Trigger, ...], Accepts("Sequence[str | Mapping[str, Any]]")
    ] = option(
        (),
        "These start a lazy grammar. Each is a word, or an object with a type and a value.",
        flag=False,
        max_length=64,
    )
    preserved_tokens: tuple[str, ...] = option(
        (), "Treat these special tokens as their text.", flag=False, max_length=256
    )

    @field_validator("json_schema", mode="wrap")
    @classmethod
    def _parse_json_schema(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        return TypeSchema(value) if is_type(value) else validate(value)

    @field_validator("response_format", mode="wrap")
    @classmethod
    def _parse_response_format(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if is_type(value):
            return {"type": "json_schema", "schema": TypeSchema(value)}
        _schema_of(value := validate(value))
        return value

    @model_validator(mode="after")
    def _check_one_constraint(self) -> Self:
        schemas = (self.json_schema, _schema_of(self.response_format))
        constraints = (*schemas, self.grammar or None, self.regex or None)
        if sum(each is not None for each in constraints) > 1:
            raise ValueError("Give only one of json_schema, response_format, grammar and regex")
        if self.grammar_lazy and not self.grammar_triggers:
            raise ValueError("grammar_lazy needs grammar_triggers")
        return self

    @property
    def reply_schema(self) -> Mapping[str, Any] | None:
        """The JSON Schema that the reply must fit, from `json_schema` or `response_format`."""
        return _schema_of(self.response_format) if self.json_schema is None else self.json_schema

    @property
    def schema_type(self) -> Any:
        """The Python type that was given as the reply's schema, or None."""
        return schema.python_type if isinstance(schema := self.reply_schema, TypeSchema) else None

    @property
    def is_strict(self) -> bool:
        """Whether to refuse a JSON Schema that the grammar cannot enforce in full."""
        match self.response_format:
            case {"json_schema": {"strict": True}} | {"strict": True}:
                return self.json_schema is None
        return False

    @property
    def constraint_name(self) -> str | None:
        """The name of the option that constrains the reply, if one does."""
        if self.reply_schema is not None:
            return "response_format" if self.json_schema is None else "json_schema"
        if self.grammar:
            return "grammar"
        return "regex" if self.regex else None


def _schema_of(response_format: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The JSON Schema that an OpenAI `response_format` asks for, or None for plain text."""
    if not response_format or response_format.get("type") == "text":
        return None
    if response_format.get("type") not in ("json_object", "json_schema"):
        raise ValueError("its type should be text, json_object or json_schema")
    match response_format:
        case {"json_schema": {"schema": schema}} | {"schema": schema} if schema is not None:
            if not isinstance(schema, Mapping):
                raise ValueError("its schema should be an object")
            return schema
    return {"type": "object"}
