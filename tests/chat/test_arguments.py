"""What a call's grammar allows, the parser must read, whatever the tool's schema."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from paceline import OptionError, PromptError
from paceline.chat.formats import CALL_FORMATS
from paceline.chat.grammar import reply_grammar
from paceline.chat.messages import checked_messages
from paceline.chat.parser import Expectation, ReplyParser
from paceline.chat.scanner import plainly
from paceline.chat.schemas import Schema
from paceline.chat.tools import checked_tools
from paceline.options import RequestOptions

FORMATS = {each.name: each for each in CALL_FORMATS}
BYTES = LLTokenizer("byte")
QUOTE = '<|"|>'


class Tool:
    def __init__(self, format_name, properties, **more):
        parameters = {"properties": properties, "required": list(properties), **more}
        tools = [{"function": {"name": "f", "parameters": parameters}}]
        schemas = checked_tools(RequestOptions.parse({"tools": tools})).callable
        self.expected = Expectation(calls=FORMATS[format_name], tools=schemas)
        self.grammar = reply_grammar(self.expected, None, must_call=True, is_parallel=False)

    def matcher(self):
        return LLMatcher(BYTES, self.grammar.serialized(), log_level=0)

    def allows(self, text):
        matcher, data = self.matcher(), list(text.encode())
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()

    def read(self, text):
        assert self.allows(text)
        parser = ReplyParser(self.expected)
        call, arguments = parser.feed(text) + parser.finish()
        assert (call, arguments.kind) == (("call", "f"), "arguments")
        return json.loads(arguments.text)


def glm(key, value):
    return f"<tool_call>f<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>"


def gemma(key, value):
    return f"<|tool_call>call:f{{{key}:{value}}}<tool_call|>"


@pytest.mark.parametrize("key", ["", 'a"b', "<k>", "two\nlines", "k" * 200], ids=len)
def test_a_tag_may_have_any_key(key):
    assert Tool("GLM", {key: {"type": "integer"}}).read(glm(key, 1)) == {key: 1}


def test_a_closing_tag_in_a_string_of_json_is_text():
    value = ["</arg_value></tool_call>", '"</arg_value>', "\\"]
    assert Tool("GLM", {"a": {"type": "array"}}).read(glm("a", json.dumps(value))) == {"a": value}


def test_a_choice_that_a_format_cannot_write_is_not_offered():
    tool = Tool("GLM", {"a": {"enum": ["x", "</arg_value>"]}})
    assert tool.read(glm("a", "x")) == {"a": "x"}
    assert not tool.allows(glm("a", "</arg_value>"))

    tool = Tool("Gemma 4", {"a": {"enum": [1, QUOTE, {"b:c": 1}]}})
    assert tool.read(gemma("a", 1)) == {"a": 1}
    assert not tool.allows(gemma("a", QUOTE * 3))
    assert not tool.allows(gemma("a", "{b:c:1}"))


def test_an_empty_constant_allows_nothing_else():
    tool = Tool("GLM", {"a": {"const": ""}})
    assert tool.read(glm("a", "")) == {"a": ""}
    assert not tool.allows(glm("a", "x"))


def test_a_value_of_no_type_cannot_be_left_blank():
    assert not Tool("Gemma 4", {"a": {"type": []}}, required=[]).allows(gemma("a", ""))


def test_harmony_s_type_does_not_run_into_the_name():
    tool, call = Tool("Harmony", {}), "<|channel|>commentary to=functions.f{}<|message|>{{}}"
    for kind in ("", " json", " <|constrain|>json", "<|constrain|> json"):
        assert tool.read(call.format(kind)) == {}
    assert not tool.allows(call.format("json"))


@pytest.mark.timeout(20)
@pytest.mark.parametrize(("name", "call"), [("GLM", glm), ("Gemma 4", gemma)])
def test_many_paths_to_a_definition_cost_no_more_than_one(name, call):
    again = {"$ref": "#/$defs/d"}
    definitions = {"d": {"anyOf": [{"type": "null"}, *[again] * 200]}}
    assert len(Tool(name, {"a": again}, **{"$defs": definitions}).grammar.lark) < 20_000

    tool = Tool(name, {f"p{i}": {"$ref": "#"} for i in range(60)}, required=[])
    assert tool.read(call("p7", "{}")) == {"p7": {}}


def test_a_part_takes_along_only_what_it_refers_to():
    listed = {"items": {"$ref": "#/$defs/a~1b"}}
    root = {"$defs": {"a/b": {"$ref": "#/$defs/c/anyOf/0"}, "c": {"anyOf": [{"const": 1}]}}}
    assert Schema(root, root).part(listed).standalone == {
        "items": {"$ref": "#/$defs/0"},
        "$defs": {"0": {"$ref": "#/$defs/1"}, "1": {"const": 1}},
    }


def test_deep_nesting_is_refused_or_kept_as_text():
    text = '{"items": ' * 600 + "{}" + "}" * 600
    with pytest.raises(OptionError, match="tools: it is nested too deeply"):
        Tool("Hermes", {"a": json.loads(text)})
    with pytest.raises(PromptError, match="nested too deeply"):
        checked_messages([{"role": "user", "content": "", "more": json.loads(text)}])
    calls = [{"function": {"name": "f", "arguments": text}}]
    (message,) = checked_messages([{"role": "assistant", "tool_calls": calls}])
    assert message["tool_calls"][0]["function"]["arguments"] == {"arguments": text}


awkward = st.sampled_from(["a", "", 'q"', "k:v", "\n", "é", QUOTE, "</arg_value>", "</parameter>"])
schemas = st.recursive(
    st.fixed_dictionaries({"type": st.sampled_from(["string", "integer", ["string", "null"]])})
    | st.fixed_dictionaries({"const": awkward | st.dictionaries(awkward, awkward, max_size=1)}),
    lambda inner: (
        st.fixed_dictionaries({"type": st.just("array"), "items": inner})
        | st.fixed_dictionaries({"anyOf": st.lists(inner, min_size=1, max_size=2)})
    ),
    max_leaves=3,
)


@pytest.mark.parametrize("name", ["Harmony", "Gemma 4", "tagged Qwen", "DeepSeek V4"])
@given(st.dictionaries(awkward, schemas, max_size=2), st.randoms(use_true_random=True))
def test_any_call_that_the_grammar_allows_is_read_as_an_object(name, properties, random):
    tool = Tool(name, properties)
    words = [plainly(each, "f").encode() for each in FORMATS[name].markers if each]
    words += [bytes([byte]) for byte in b'{}[]",:\\ \n1']
    matcher, text = tool.matcher(), b""
    while not matcher.is_accepting():
        fitting = [word for word in words if matcher.validate_tokens(list(word)) == len(word)]
        allowed = [bytes([i]) for i, bit in enumerate(matcher.compute_logit_bias()[:255]) if bit]
        word = random.choice(fitting if fitting and random.random() < 0.9 else allowed)
        assert matcher.consume_tokens(list(word))
        text += word
    assert isinstance(tool.read(text.decode().strip()), dict)
