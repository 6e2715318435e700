"""Every template that comes with llama.cpp."""

import json
import re
from datetime import date
from pathlib import Path

import pytest

from paceline import PacelineError, PromptError
from paceline.chat.formats import CALL_FORMATS
from paceline.chat.parser import ReplyParser
from paceline.chat.scanner import loosely, plainly
from support.grammars import allows
from support.templates import (
    LAMP,
    NOT_FOR_CHAT,
    QWEN,
    WEATHER,
    chat_template_names,
    exchange,
    tool,
    turn,
)

MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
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
    "Apertus-8B-Instruct": "Apertus",
    "Apriel-1.6-15b-Thinker-fixed": "Apriel",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": "Cohere",
    "meetkai-functionary-medium-v3.1": "Functionary 3.1",
    "meetkai-functionary-medium-v3.2": "Functionary 3.2",
    "GigaChat3-10B-A1.8B": "GigaChat 3",
    "GigaChat3.1-10B-A1.8B": "GigaChat 3.1",
    "ibm-granite-granite-3.3-2B-Instruct": "Granite 3",
    "tencent-Hy3": "Hunyuan 3",
    "IFM-K2-Horizon": "IFM",
    "thinkingmachines-Inkling": "Inkling",
    "moonshotai-Kimi-K2": "Kimi K2",
    "Kimi-K2-Thinking": "Kimi K2",
    "Kimi-K3": "Kimi K3",
    "LFM2-8B-A1B": "LFM2",
    "LFM2.5-8B-A1B": "LFM2",
    "inclusionai-ling-3.0-flash": "Ling",
    "openbmb-MiniCPM5-1B": "MiniCPM 5",
    "MiniMax-M1": "MiniMax M1",
    "MiniMax-M3": "MiniMax M3",
    "muse-glimmer": "Muse",
    "NVIDIA-Nemotron-Nano-v2": "Nemotron",
    "upstage-Solar-Open-100B": "Solar",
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


def written_calls(chat, calls):
    """What the template makes of them, from the first marker to the last."""
    text = turn(chat, [QUESTION, *exchange(*calls)], tools=[EDIT, LAMP]).text
    text = re.split(r"\[TOOL_RESULTS|OUTCOME|<.START_TOOL_RES", text.rpartition("QUESTION")[2])[0]
    way = chat.dialect.calls
    spelling = way.spellings[-1 if way.name == "Harmony" else 0]
    start = re.search(loosely(spelling.trigger + spelling.head, calls[0][0]), text).start()
    last = spelling.closing or spelling.tail or getattr(way.arguments, "end", "}")
    *_, end = re.finditer(loosely(last), text)
    return text[start : end.end()]


def without_thinking(chat, **options):
    """A turn, and what its reply begins with if the prompt has opened a thought all the same."""
    reply = turn(chat, [QUESTION], reasoning="off", **options)
    return reply, chat.dialect.thinking.closing if reply.budget and reply.budget.is_thinking else ""


def parsed(reply, text):
    """The reasoning, the text and the calls that a turn's parser finds."""
    parts = reply.parser.feed(text) + reply.parser.finish()
    reasoning, content, names, objects = (
        [part.text for part in parts if part.kind == kind]
        for kind in ("reasoning", "text", "call", "arguments")
    )
    calls = list(zip(names, map(json.loads, objects), strict=True))
    return "".join(reasoning), "".join(content), calls


@pytest.mark.parametrize(("name", "format_name"), NATIVE.items())
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_grammar_and_parser_take_what_the_template_writes(chat, name, format_name, choice):
    chat = chat(name)
    assert chat.dialect.calls.name == format_name
    calls = [("edit", ARGUMENTS), ("lamp", {"on": True})][: 1 + chat.dialect.has_parallel_calls]
    text = written_calls(chat, calls)
    for value in (True, ARGUMENTS["rows"]):  # some templates print Python's notation
        text = text.replace(str(value), json.dumps(value))
    reply, closing = without_thinking(chat, tools=[EDIT, LAMP], tool_choice=choice)
    text = closing + text
    assert parsed(reply, text) == ("", "", calls)

    assert allows(reply.grammar, text)
    for right, wrong in [("cut", "other"), ("1.5", "x"), ("code", "coda")]:
        assert not allows(reply.grammar, text.replace(right, wrong))
    assert not allows(reply.grammar, text + " It is done.")
    assert allows(reply.grammar, "No call.") == (choice == "auto")


@pytest.mark.parametrize("name", NATIVE)
def test_what_agents_send_can_be_written(chat, name):
    """Calls in parallel, a user who interrupts, and a choice with a default."""
    calls = exchange(("weather", {"city": "FIRST"}), ("weather", {"city": "SECOND"}))
    tools = [WEATHER, tool("fan", speed={"type": "integer", "enum": [1, 2], "default": 1})]
    text = turn(chat(name), [QUESTION, QUESTION, *calls, QUESTION], tools=tools).text
    assert [text.count(word) for word in ("QUESTION", "FIRST", "SECOND", "OUTCOME")] == [3, 1, 1, 2]


def test_an_optional_property_may_follow_a_required_one(chat):
    tools = [tool("f", ["b"], a={"type": "integer"}, b={"type": "integer"})]
    grammar = turn(chat("Qwen-Qwen2.5-7B-Instruct"), [QUESTION], tools=tools).grammar
    text = '<tool_call>\n{"name": "f", "arguments": {"b": 1, "a": 2}}\n</tool_call>'
    assert allows(grammar, text)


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
    verdicts = {name: verdict(chat(name)) for name in chat_template_names()}
    assert listed == verdicts | dict.fromkeys(NOT_FOR_CHAT, "none")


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


def test_every_format_is_tested_on_a_template():
    assert set(NATIVE.values()) == {each.name for each in CALL_FORMATS}


ANSWER = {"type": "object", "properties": {"name": {"type": "integer"}}, "required": ["name"]}


@pytest.mark.parametrize("name", NATIVE)
def test_with_a_schema_a_reply_is_calls_or_the_answer(chat, name):
    chat = chat(name)
    reply, begun = without_thinking(chat, tools=[EDIT], json_schema=ANSWER)
    assert allows(reply.grammar, begun + written_calls(chat, [("edit", {"code": "a"})]))
    begun += plainly(chat.dialect.thinking.answer) if chat.dialect.thinking else ""
    assert allows(reply.grammar, begun + '{"name": 1}')
    assert not allows(reply.grammar, begun + '{"name": "a"}')
    assert parsed(reply, begun + '{"name": 1}') == ("", '{"name": 1}', [])


@pytest.mark.parametrize("name", NATIVE)
def test_a_call_that_is_cut_short_is_never_text(chat, name):
    chat = chat(name)
    text = written_calls(chat, [("lamp", {"on": True})])
    for choice, shortest in [("required", 1), ("auto", text.rindex("lamp") + 2)]:
        reply, closing = without_thinking(chat, tools=[LAMP], tool_choice=choice)
        for length in range(shortest, len(text), 4):
            parser = ReplyParser(reply.parser._expected)
            parts = parser.feed(closing + text[:length]) + parser.finish()
            assert {part.kind for part in parts} <= {"call", "arguments"}, text[:length]


@pytest.mark.parametrize(
    "name",
    [
        QWEN,
        "google-gemma-4-31B-it",
        "deepseek-ai-DeepSeek-V3.2",
        "deepseek-ai-DeepSeek-V4",
        MINISTRAL,
        "inclusionai-ling-3.0-flash",
        "Kimi-K2-Thinking",
    ],
)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_may_open_inside_a_thought(chat, name, choice):
    chat, calls = chat(name), [("edit", {"code": "a"})]
    reply = turn(chat, [QUESTION], tools=[EDIT], tool_choice=choice)
    opening = chat.dialect.thinking.opening
    text = "" if reply.text.rstrip().endswith(opening) else opening
    text += "Hm.\n" + written_calls(chat, calls)
    assert allows(reply.grammar, text)
    assert not allows(reply.grammar, text.replace("code", "coda"))
    assert parsed(reply, text) == ("Hm.", "", calls)


GEMMA, GPT_OSS = "google-gemma-4-31B-it", "openai-gpt-oss-120b"
NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "text", "reasoning"),
    [
        (GEMMA, "Yes.<channel|>", ""),
        (GEMMA, "<|channel><|channel>thought\nHm.<channel|>Yes.", "Hm."),
        (GEMMA, "Yes.<|channel>thought\nHm.<channel|>", "Hm."),
        (GPT_OSS, f"<|channel|>commentary{ANALYSIS}Hm.{NEXT}{FINAL}Yes.", "Hm."),
        (
            GPT_OSS,
            f"{ANALYSIS}Hm.{NEXT}<|channel|>commentary to=assistant{FINAL}Yes.<|end|>",
            "Hm.",
        ),
        (GPT_OSS, f"<|channel|>analysis to=python code<|message|>1+1{NEXT}{FINAL}Yes.", "1+1"),
        (GPT_OSS, f" to=python<|channel|>analysis<|message|>1+1{NEXT}{FINAL}Yes.", "1+1"),
        ("Qwen-Qwen3-0.6B", "</think>\n\nYes.", ""),
        ("Cohere2MoE", "Hm.<|END_THINKING|><|START_TEXT|>Yes.<|END_TEXT|>", "Hm."),
        (
            "Kimi-K3",
            "Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes.<|close|>response<|sep|>",
            "Hm.",
        ),
        (
            "muse-spark",
            " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes.",
            "Hm.",
        ),
        (
            "thinkingmachines-Inkling",
            "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Yes.",
            "Hm.",
        ),
        ("upstage-Solar-Open-100B", "<|think|>Hm.<|end|><|begin|>assistant<|content|>Yes.", "Hm."),
        ("meetkai-functionary-medium-v3.2", "all\nYes.", ""),
    ],
)
def test_markers_are_no_part_of_the_answer(chat, name, text, reasoning):
    reply = turn(chat(name), [QUESTION], tools=[LAMP])
    assert allows(reply.grammar, text)
    assert parsed(reply, text) == (reasoning, "Yes.", [])


def test_gemma_may_think_again_though_its_thinking_is_off(chat):
    reply = turn(chat(GEMMA), [QUESTION], reasoning="off")
    assert parsed(reply, "Yes.<|channel>thought\n<channel|><channel|>") == ("", "Yes.", [])


def test_functionary_s_prompt_has_begun_its_first_call(chat):
    reply = turn(chat("meetkai-functionary-medium-v3.2"), [QUESTION], tools=[LAMP])
    assert reply.text.endswith(">>>")
    assert not allows(reply.grammar, 'lamp\n{"on": 1}')
    assert parsed(reply, 'lamp\n{"on": true}') == ("", "", [("lamp", {"on": True})])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("code='it\\'s \"a\"\n\\d)'", {"code": 'it\'s "a"\n\\d)'}),
        ("mode='cut',code=\"True\\n\"", {"mode": "cut", "code": "True\n"}),
        ("code='', tags=['a', \"b\"], on=None", {"code": "", "tags": ["a", "b"], "on": None}),
        ("code='', on=False", {"code": "", "on": False}),
        ("code='', mode='other'", None),
        ("code='', tags=[1]", None),
        ("mode='cut'", None),
    ],
)
def test_lfm2_writes_python(chat, written, meant):
    more = {"tags": {"type": "array", "items": {"type": "string"}}}
    more |= {"on": {"anyOf": [{"type": "boolean"}, {"type": "null"}]}}
    edit = tool("edit", ["code"], **EDIT["function"]["parameters"]["properties"], **more)
    reply = turn(chat("LFM2-8B-A1B"), [QUESTION], tools=[edit])
    text = f"<|tool_call_start|>[edit({written})]<|tool_call_end|>"
    assert allows(reply.grammar, text) == bool(meant)
    if meant:
        assert parsed(reply, text) == ("", "", [("edit", meant)])


@pytest.mark.parametrize(
    ("name", "asked", "shown"),
    [
        (GPT_OSS, "low", "Reasoning: low"),
        (GPT_OSS, "minimal", "Reasoning: low"),
        (GPT_OSS, "max", "Reasoning: high"),
        ("IFM-K2-Horizon", "max", "<ifm|think>"),
        ("tencent-Hy3", "medium", "reasoning_effort:high"),
        ("Kimi-K3", "medium", "thinking_effort=high"),
        ("muse-spark", "xhigh", "Reasoning strength: 256"),
        ("thinkingmachines-Inkling", "xhigh", "level: 0.99"),
        ("deepseek-ai-DeepSeek-V4", "xhigh", "Absolute maximum"),
        ("deepseek-ai-DeepSeek-V4", "low", "<s><｜User｜>"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(chat, name, asked, shown):
    assert shown in turn(chat(name), [QUESTION], reasoning_effort=asked).text


def test_an_effort_that_is_on_no_scale_is_refused_by_the_template(chat):
    with pytest.raises(PromptError, match="Unsupported reasoning_effort"):
        turn(chat("IFM-K2-Horizon"), [QUESTION], reasoning_effort="heroic")


@pytest.mark.parametrize("tag", ["think_fast", "think_faster"])
@pytest.mark.parametrize("is_closed_by_its_tag", [True, False])
def test_ifm_s_thinking_at_a_lower_effort_is_reasoning(chat, tag, is_closed_by_its_tag):
    effort = "medium" if tag == "think_fast" else "low"
    reply = turn(chat("IFM-K2-Horizon"), [QUESTION], reasoning_effort=effort, json_schema=ANSWER)
    thought = f"Hm.</ifm|{tag if is_closed_by_its_tag else 'think'}>"
    assert allows(reply.grammar, thought + '{"name": 1}')
    assert parsed(reply, thought + '{"name": 1}') == ("Hm.", '{"name": 1}', [])
    assert reply.budget.is_thinking
    reply.budget.add(thought.encode())
    assert not reply.budget.is_thinking


@pytest.mark.parametrize(
    "name", [GPT_OSS, "LFM2.5-8B-A1B", "upstage-Solar-Open-100B", QWEN, MINISTRAL]
)
@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
@pytest.mark.parametrize("text", ["", "On it."])
def test_the_reasoning_before_a_call_goes_where_the_template_reads_it(chat, name, key, text):
    call, result = exchange(("lamp", {"on": True}))
    messages = [QUESTION, call | {key: "THOUGHT", "content": text}, result]
    assert turn(chat(name), messages, tools=[LAMP]).text.count("THOUGHT") == 1


def test_ministral_gets_its_clients_thinking_parts_back(chat):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    messages = [QUESTION, {"role": "assistant", "content": parts}, QUESTION]
    assert "[/INST][THINK]Hm.[/THINK]Yes.</s>" in turn(chat(MINISTRAL), messages).text


@pytest.mark.parametrize("name", [GPT_OSS, "LFM2.5-8B-A1B"])
@pytest.mark.parametrize("value", [None, [{"id": 1}]])
def test_reasoning_that_is_not_text_is_left_out(chat, name, value):
    answer = {"role": "assistant", "content": "Yes."}
    untidy = answer | {"thinking": value, "reasoning": value, "reasoning_content": None}
    texts = [turn(chat(name), [QUESTION, each, QUESTION]).text for each in (answer, untidy)]
    assert texts[0] == texts[1]
