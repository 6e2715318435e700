import pytest

from paceline.chat.messages import checked_messages
from paceline.errors import PromptError

HELLO = {"role": "user", "content": "Hello"}


def user(content):
    return [{"role": "user", "content": content}]


def test_text_parts_are_joined_in_a_copy():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = user(parts)
    assert checked_messages(messages) == user("one\ntwo")
    assert messages[0]["content"] is parts


@pytest.mark.parametrize("content", [{"content": None}, {}], ids=["none", "absent"])
def test_tool_calls_need_no_content(content):
    made = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {}}}
    call = {"role": "assistant", "tool_calls": [made]}
    assert checked_messages((call | content,)) == [call | {"content": ""}]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hello", "list of messages.*not str"),
        (HELLO, "list of messages.*not dict"),
        (None, "list of messages.*not None"),
        ([], "at least one message"),
        ([HELLO, "Hi"], r"messages\[1\] must be a dict"),
        ([{"content": "Hello"}], "needs a role"),
        ([{"role": 1, "content": "Hello"}], "needs a role"),
        (user(None), "needs content"),
        (user(7), "content must be a string.*not int"),
        (user(b"Hello"), "content must be a string.*not bytes"),
        (user([7]), r"content\[0\] must have the form"),
        (user([{"type": "text", "text": 7}]), r"content\[0\] must have the form"),
        (user([{"type": "file", "file": {}}]), "the type 'file'"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_cause(messages, cause):
    with pytest.raises(PromptError, match=cause):
        checked_messages(messages)
