"""Every template that comes with llama.cpp."""

import functools
import json
import re
from datetime import date
from pathlib import Path

import pytest

from paceline import LLM, PacelineError, PromptError
from paceline.chat import Chat, ChatTemplate
from paceline.options import RequestOptions
from paceline.sampling.lexicon import Lexicon
from support.templates import LAMP, QWEN, WEATHER, template_names, template_path, tool

NATIVE = {
    "Qwen-Qwen2.5-7B-Instruct": "Hermes",
    QWEN: "tagged Qwen",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama 3",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral Nemo",
    "openai-gpt-oss-120b": "Harmony",
    "google-gemma-4-31B-it": "Gemma 4",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "DeepSeek R1",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek V3.1",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeek V3.2",
    "deepseek-ai-DeepSeek-V4": "DeepSeek V4",
    "GLM-4.6": "GLM",
    "MiniMax-M2": "MiniMax M2",
    "ByteDance-Seed-OSS": "Seed",
}
ROW = {"type": "object", "properties": {"n": {"type": "number"}, "s": {"type": "string"}}}
EDIT = tool(
    "edit",
    ["code"],
    code={"type": "string"},
    mode={"type": "string", "enum": ["add", "cut"]},
    rows={"type": "array", "items": ROW},
)
ARGUMENTS = {"code": 'if a < b:\n  say("é}")', "mode": "cut", "rows": [{"n": 1.5, "s": "x,y:"}]}
QUESTION = {"role": "user", "content": "QUESTION"}


@pytest.fixture(scope="module")
def vocabulary(tiny):
    with LLM(tiny()) as llm, llm._runtime.vocabulary() as vocabulary:
        yield vocabulary


@pytest.fixture(scope="module")
def chat(vocabulary):
    @functools.cache
    def of(name):
        source = template_path(name).read_text()
        return Chat(ChatTemplate(source, bos_token="<s>", eos_token="</s>"), vocabulary)

    return of


def turn(chat, messages, **options):
    return chat.turn(messages, RequestOptions.parse(options))


def exchange(*calls):
    listed = [
        {"id": f"call_{i}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for i, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "OUTCOME"} for c in listed]
    return [{"role": "assistant", "content": None, "tool_calls": listed}, *results]


def written_calls(chat, calls):
    """What the template makes of them, from the first marker to the last."""
    text = turn(chat, [QUESTION, *exchange(*calls)], tools=[EDIT, LAMP]).text
    text = re.split(r"\[TOOL_RESULTS|OUTCOME", text.rpartition("QUESTION")[2])[0]
    spelling = chat.dialect.calls.spellings[-1 if chat.dialect.calls.name == "Harmony" else 0]
    end = getattr(chat.dialect.calls.arguments, "end", "}")
    last = (spelling.closing or spelling.tail or end).split()[-1].rpartition("»")[2]
    return text[text.index(spelling.trigger.split()[0] if spelling.trigger else "{") :][
        : text.rindex(last) + len(last) - len(text) or None
    ]


def follows(vocabulary, grammar, text):
    lexicon = Lexicon(vocabulary)
    matcher, tokens = lexicon.matcher(grammar), lexicon.tokenize(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize(("name", "format_name"), NATIVE.items())
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_grammar_and_parser_take_what_the_template_writes(
    chat, vocabulary, name, format_name, choice
):
    chat = chat(name)
    assert chat.dialect.calls.name == format_name
    calls = [("edit", ARGUMENTS), ("lamp", {"on": True})][: 1 + chat.dialect.has_parallel_calls]
    text = written_calls(chat, calls)
    for value in (True, ARGUMENTS["rows"]):  # some templates print Python's notation
        text = text.replace(str(value), json.dumps(value))
    reply = turn(chat, [QUESTION], tools=[EDIT, LAMP], tool_choice=choice, reasoning="off")
    parts = reply.parser.feed(text) + reply.parser.finish()
    names, objects = ([p.text for p in parts if p.kind == kind] for kind in ("call", "arguments"))
    assert list(zip(names, map(json.loads, objects), strict=True)) == calls
    assert len(parts) == 2 * len(calls)

    assert follows(vocabulary, reply.grammar, text)
    for right, wrong in [("cut", "other"), ("1.5", "x"), ("code", "coda")]:
        assert not follows(vocabulary, reply.grammar, text.replace(right, wrong))
    assert follows(vocabulary, reply.grammar, "No call.") == (choice == "auto")


@pytest.mark.parametrize("name", NATIVE)
def test_what_agents_send_can_be_written(chat, name):
    """Calls in parallel, a user who interrupts, and a choice with a default."""
    calls = exchange(("weather", {"city": "FIRST"}), ("weather", {"city": "SECOND"}))
    tools = [WEATHER, tool("fan", speed={"type": "integer", "enum": [1, 2], "default": 1})]
    text = turn(chat(name), [QUESTION, QUESTION, *calls, QUESTION], tools=tools).text
    assert [text.count(word) for word in ("QUESTION", "FIRST", "SECOND", "OUTCOME")] == [3, 1, 1, 2]


def test_an_optional_property_may_follow_a_required_one(chat, vocabulary):
    tools = [tool("f", ["b"], a={"type": "integer"}, b={"type": "integer"})]
    grammar = turn(chat("Qwen-Qwen2.5-7B-Instruct"), [QUESTION], tools=tools).grammar
    text = '<tool_call>\n{"name": "f", "arguments": {"b": 1, "a": 2}}\n</tool_call>'
    assert follows(vocabulary, grammar, text)


def test_llama_3_is_told_the_date(chat):
    text = turn(chat("meta-llama-Llama-3.3-70B-Instruct"), [QUESTION]).text
    assert f"{date.today():%b %Y}" in text


def test_gemma_s_turn_is_open_after_a_result(chat):
    call, result = exchange(("lamp", {"on": True}))
    messages = [QUESTION, call | {"content": "On it."}, result]
    assert not turn(chat("google-gemma-4-31B-it"), messages, tools=[LAMP]).text.endswith(
        "<turn|>\n"
    )


def test_described_tools_come_with_leave_to_answer(chat):
    """Without it, SmolLM2-1.7B calls again and again."""
    text = turn(chat("google-gemma-2-2b-it"), [QUESTION], tools=[LAMP]).text
    assert text.index("</tool_call>") < text.index("answer the user") < text.index("QUESTION")


def verdict(chat):
    """What the manual says of a template."""
    system = {"role": "system", "content": "RULE"}
    later = [{"role": "assistant", "content": "Done."}, system | {"content": "LATER"}, QUESTION]
    conversation = [system, QUESTION, *exchange(("weather", {"city": "CITY"})), *later]
    try:
        text = turn(chat, conversation, tools=[WEATHER]).text
    except PacelineError:
        return "none"
    if not all(word in text for word in ("RULE", "Does weather", "CITY", "OUTCOME", "LATER")):
        return "none"
    return chat.dialect.calls.name if chat.dialect.calls else "generic"


def test_the_manual_lists_what_works(chat):
    page = (Path(__file__).parents[2] / "docs/tools.md").read_text().partition("## Templates")[2]
    rows = re.findall(r"^\| ([^|]+) \| (`.*) \|$", page, re.MULTILINE)
    listed = {name: kind for kind, names in rows for name in re.findall("`(.+?)`", names)}
    assert listed == {name: verdict(chat(name)) for name in template_names()}


def test_leading_system_messages_merge_and_a_later_one_stays_in_place(chat):
    roles = ["system", "developer", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": f"text{i}"} for i, role in enumerate(roles)]
    text = turn(chat(QWEN), messages).text
    assert text.startswith("<|im_start|>system\ntext0\n\ntext1<|im_end|>")
    assert "<|im_start|>user\ntext4\n\ntext5<|im_end|>" in text
    assert "<|im_start|>system\ntext4" in turn(chat("Qwen-Qwen2.5-7B-Instruct"), messages).text
    assert "user\ntext0\n\ntext1\n\ntext2" in turn(chat("google-gemma-2-2b-it"), messages).text


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, "<think>\n"),
        ({"reasoning": "off"}, "</think>\n\n"),
        ({"reasoning_effort": "none"}, "</think>\n\n"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "</think>\n\n"),
    ],
)
def test_thinking_can_be_switched_off(chat, options, ending):
    assert turn(chat(QWEN), [QUESTION], **options).text.endswith(ending)


def test_thinking_that_a_template_always_opens_is_closed_for_it(chat):
    assert turn(chat("MiniMax-M2"), [QUESTION], reasoning="off").text.endswith("<think>\n</think>")


@pytest.mark.parametrize(
    ("name", "messages", "options", "message"),
    [
        ("IFM-K2-Horizon", [QUESTION], {"reasoning_effort": "max"}, "refuses"),
        (QWEN, [QUESTION, exchange(("f", {}))[0]], {}, "cannot be continued"),
        (QWEN, [{"role": "assistant", "tool_calls": [{}]}], {}, r"tool_calls\[0\]"),
    ],
)
def test_a_conversation_that_cannot_be_written(chat, name, messages, options, message):
    with pytest.raises(PromptError, match=message):
        turn(chat(name), messages, **options)
