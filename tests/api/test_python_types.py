"""Pydantic models as schemas, and functions as tools."""

import functools
import json
import pickle
from dataclasses import asdict, dataclass
from decimal import Decimal
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field, TypeAdapter, field_validator

from paceline import LLM, OptionError, ParseError
from paceline.options import RequestOptions


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = Field(ge=2, le=4, alias="leg count")


@dataclass
class Lamp:
    on: bool


def dim(lamp: Lamp, percent: Annotated[int, Field(ge=0, le=100, description="How bright")] = 50):
    """Dim a lamp.

    It may be off.
    """
    return lamp, percent


@pytest.fixture(scope="module")
def llm(smol):
    with LLM(smol("Q8_0"), ctx_size=1024, temperature=0, max_tokens=80) as llm:
        yield llm


def test_a_string_is_a_message_of_the_user(llm):
    messages = [{"role": "user", "content": "Hi"}]
    assert llm.apply_template("Hi") == llm.apply_template(messages)
    expected = llm.chat(messages, max_tokens=8).text
    assert llm.chat("Hi", max_tokens=8).text == expected != ""
    assert llm.stream_chat("Hi", max_tokens=8).result().text == expected
    assert llm.chat_many(["Hi"], max_tokens=8)[0].text == expected


@pytest.mark.parametrize("keyword", ["json_schema", "response_format"])
def test_a_pydantic_model_constrains_the_reply_and_parses_it(llm, keyword):
    reply = llm.chat("Describe a cat.", **{keyword: Pet})
    assert isinstance(reply.parsed, Pet)
    assert reply.text == llm.chat("Describe a cat.", json_schema=Pet.model_json_schema()).text
    assert json.loads(json.dumps(asdict(reply)))["text"] == reply.text
    assert pickle.loads(pickle.dumps(reply)).parsed == reply.parsed


def test_other_types_plain_schemas_streams_and_defaults_parse_too(llm, smol):
    lamps = Annotated[list[Lamp], Field(min_length=2, max_length=2)]
    assert (
        list(map(type, llm.stream_chat("Lamps?", json_schema=lamps).result().parsed)) == [Lamp] * 2
    )
    assert llm.generate("A:", json_schema={"const": {"a": [1]}}).parsed == {"a": [1]}
    price = Annotated[Decimal, Field(ge=1, le=9, multiple_of=1)]
    assert 1 <= llm.generate('Food: "', json_schema=price).parsed <= 9
    with LLM(smol("Q8_0"), ctx_size=256, json_schema=Lamp) as typed:
        assert isinstance(typed.chat("A lamp?").parsed, Lamp)
        assert typed.chat("A lamp?", json_schema={"const": 1}).parsed == 1


def test_a_reply_that_cannot_be_parsed_is_kept_and_says_why(llm):
    class Picky(BaseModel):
        on: bool

        @field_validator("on")
        @classmethod
        def refuse(cls, _):
            raise ValueError("never good enough")

    cases = {
        "never good enough": llm.chat("A lamp?", json_schema=Picky),
        "finish_reason is length": llm.chat("A number?", regex="[1-9]{9}", max_tokens=2),
        "Invalid JSON": llm.chat("Hi", regex="Hello"),
    }
    for reason, reply in cases.items():
        assert reply.text
        with pytest.raises(ParseError, match=reason):
            _ = reply.parsed


def test_a_function_is_described_by_its_signature_and_docstring():
    (tool,) = RequestOptions.parse({"tools": [dim]}).tools
    function = tool["function"]
    assert (function["name"], function["description"]) == ("dim", "Dim a lamp.\n\nIt may be off.")
    assert function["parameters"]["required"] == ["lamp"]
    assert function["parameters"]["properties"]["percent"] == {
        "type": "integer",
        "minimum": 0,
        "maximum": 100,
        "default": 50,
        "description": "How bright",
    }


def test_a_method_is_a_tool_without_self_and_mixes_with_described_tools():
    class House:
        def count(self, room: "Annotated[str, 0]") -> "Missing": ...  # noqa: F821

    described = {"type": "function", "function": {"name": "other"}}
    first, second = RequestOptions.parse({"tools": [House().count, described]}).tools
    assert first["function"]["parameters"]["properties"] == {"room": {"type": "string"}}
    assert second == described
    options = RequestOptions.parse({"tools": [dim, functools.cache(dim)]})
    assert options.tools[0] == options.tools[1]


def test_the_models_call_fits_the_function(llm):
    reply = llm.chat("Dim the lamp.", tools=[dim], tool_choice=dim)
    (call,) = reply.tool_calls
    lamp, percent = TypeAdapter(dim).validate_json(call.arguments)
    assert (call.name, type(lamp), reply.unenforced) == ("dim", Lamp, ())
    assert 0 <= percent <= 100
    with pytest.raises(ParseError, match="tool calls"):
        _ = reply.parsed


def takes_an_array(pixels: np.ndarray): ...
def takes_positions(*numbers: int): ...
def takes_the_unknown(thing: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tools": [lambda: 0]}, "needs a name"),
        ({"tools": [functools.partial(dim)]}, "needs a name"),
        ({"tools": [takes_an_array]}, "ndarray"),
        ({"tools": [takes_positions]}, "takes_positions does not allow"),
        ({"tools": [takes_the_unknown]}, "Missing"),
        ({"tools": dim}, "Invalid tools"),
        ({"json_schema": np.ndarray}, "cannot describe"),
        ({"json_schema": Lamp(on=True)}, "Invalid json_schema"),
        ({"json_schema": Lamp, "regex": "a"}, "only one of"),
    ],
)
def test_what_cannot_be_described_is_refused(keywords, message):
    with pytest.raises(OptionError, match=message):
        RequestOptions.parse(keywords)
