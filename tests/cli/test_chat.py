"""The chat of `paceline run`, in a pseudo-terminal."""

import json
import re
import stat
from pathlib import Path

import pytest

from support.terminal import Terminal

SAMPLE = Path(__file__).with_name("saved_chat.json")  # as /save wrote it; it never changes


@pytest.fixture
def start(tiny, tmp_path):
    def start(*flags, **variables):
        return Terminal(["run", tiny(), "--temp", 0, "-n", 4, *flags], tmp_path, **variables)

    return start


@pytest.fixture(scope="module")
def running(tiny, tmp_path_factory):
    with Terminal(["run", tiny(), "--temp", 0, "-n", 4], tmp_path_factory.mktemp("state")) as chat:
        yield chat


@pytest.fixture
def chat(running):
    for command in ("/clear", '/system ""'):
        running.enter(command)
    return running


def messages(chat, folder):
    chat.enter(f"/save {folder}/chat.json")
    return json.loads((folder / "chat.json").read_text())["messages"]


def questions(chat, folder):
    return [each["content"] for each in messages(chat, folder) if each["role"] == "user"]


def prompt_tokens(printed):
    return int(re.search(r"\[prompt (\d+) tokens", printed)[1])


@pytest.mark.parametrize(
    "keys",
    [
        "\x1b[200~  one\r\n\r\n\ttwo\x1b[201~",
        "  one\r\r\ttwo",  # a paste that the terminal does not mark
        "  one\x1b\r\x1b\r\ttwo",
    ],
)
def test_several_lines_are_one_message(chat, tmp_path, keys):
    chat.enter(keys)
    assert questions(chat, tmp_path) == ["  one\n\n\ttwo"]


def test_a_long_unmarked_paste_is_one_message(chat, tmp_path):
    lines = ["the " * 3 + "cat"] * 100  # A line ends where the first read of 1,024 bytes does.
    chat.enter("\r".join(lines))
    assert questions(chat, tmp_path) == ["\n".join(lines)]


def test_a_backslash_continues_the_line(chat, tmp_path):
    chat.type("first\\\r")
    chat.wait_until(lambda: chat.text.endswith("> first\n."))
    chat.enter("second")
    assert questions(chat, tmp_path) == ["first\nsecond"]


def test_an_unknown_command_is_not_sent_but_a_path_is(chat, tmp_path):
    assert "did you mean /help?" in chat.enter("/hlep")
    assert "Unknown command /xyzzy; /help lists" in chat.enter("/xyzzy now")
    assert "Write /save FILE" in chat.enter("/save")
    assert "Write /clear alone" in chat.enter("/clear the table")
    assert "takes no image" in chat.enter(f"/image {__file__}")
    assert "no message to retry" in chat.enter("/retry")
    chat.enter("/etc/hosts is what?")
    chat.enter(" /help")
    assert questions(chat, tmp_path) == ["/etc/hosts is what?", "/help"]
    chat.type("/hel\t")
    chat.wait_until(lambda: chat.text.endswith("> /help"))
    listed = chat.enter("")
    assert {"/set", "/system", "/retry", "/save", "/load", "/image", "/bye"} <= set(listed.split())


def test_set_changes_later_replies_and_a_bad_value_changes_nothing(chat):
    assert "max_tokens 7" in chat.enter("/set parameter n-predict 7")
    assert "Invalid max_tokens 'many'" in chat.enter("/set max_tokens many")
    assert "did you mean 'temperature'" in chat.enter("/set temperatur 1")
    assert "restart with --ctx-size" in chat.enter("/set ctx_size 9")
    assert "Invalid spec_type" in chat.enter("/set spec_type guess")
    assert "reply 7 at" in chat.enter("the cat")
    chat.enter("/set max_tokens")
    chat.enter(r"/set regex \*a\*")
    assert chat.enter("the cat").startswith("*a* [prompt")  # and not rendered as Markdown
    chat.enter("/set regex")
    assert "reply 4 at" in chat.enter("the cat")


def test_retry_replaces_the_reply_and_uses_a_new_system_prompt(chat, tmp_path):
    before = prompt_tokens(chat.enter("the cat"))
    assert prompt_tokens(chat.enter("/retry")) == before
    chat.enter("/system Be brief.")
    assert "Be brief." in chat.enter("/system")
    assert prompt_tokens(chat.enter("/retry")) > before
    assert [each["role"] for each in messages(chat, tmp_path)] == ["system", "user", "assistant"]


def test_a_saved_conversation_continues_as_if_never_left(chat, tmp_path):
    chat.enter("/system Sé breve.")
    chat.enter("the café 語")
    path = tmp_path / "it's a chat.json"
    chat.enter(f"/save {path}")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    expected = prompt_tokens(chat.enter("the cat"))
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    chat.enter('/system ""')
    assert "Loaded 2 messages" in chat.enter(f'/load "{path}"')
    assert prompt_tokens(chat.enter("the cat")) == expected


def test_the_sample_of_a_saved_conversation_loads_whole(chat, tmp_path):
    chat.enter(f"/load {SAMPLE}")
    assert messages(chat, tmp_path) == json.loads(SAMPLE.read_text())["messages"]
    assert "reply 4 at" in chat.enter("the cat")


def test_a_bad_file_loses_nothing(chat, tmp_path):
    chat.enter("the cat")
    path = tmp_path / "notes.txt"
    for text, message in {
        "[{}]": "needs a role",
        '[{"role": "user", "content": 1}]': "messages[0].content",
        "{}": "no list",
        "Notes": "not JSON",
    }.items():
        path.write_text(text)
        assert message in chat.enter(f"/load {path}")
    assert "No such file" in chat.enter(f"/load {tmp_path}/none")
    assert "No such file" in chat.enter(f"/save {tmp_path}/none/chat.json")
    assert "not a regular file" in chat.enter(f"/save {tmp_path}")
    chat.type(f"/save {path}\r")
    chat.wait_until(lambda: chat.text.endswith("[y/N]:"))
    chat.enter("")
    assert (path.read_text(), questions(chat, tmp_path)) == ("Notes", ["the cat"])


def test_the_oldest_turns_leave_a_full_context(start, tmp_path):
    with start("-c", 512, "-sys", "Be brief.") as chat:
        sent = [f"{number} " + "the cat " * 10 for number in range(12)]
        printed = list(map(chat.enter, sent))
        assert all("reply 4 at" in each for each in printed)
        assert 1 <= sum("no longer sees the oldest" in each for each in printed) < len(sent) / 2
        assert "no room for a reply" in chat.enter("x " * 400)
        assert "reply 4 at" in chat.enter("the end")
        assert questions(chat, tmp_path) == [*map(str.strip, sent), "the end"]


def test_history_outlives_the_process_in_a_private_file(start, tmp_path):
    history = tmp_path / "paceline/history"
    with start() as chat:
        chat.enter("a secret")
        chat.type("\x04")
        assert chat.wait_for_exit() == 0
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    with start() as chat:
        chat.wait_until(lambda: chat.text.endswith(">"))
        chat.type("\x1b[A")
        chat.wait_until(lambda: chat.text.endswith("> a secret"))


@pytest.mark.parametrize(
    ("flags", "variables"), [(["--no-history"], {}), ([], {"PACELINE_HISTORY": "0"})]
)
def test_history_can_be_switched_off(start, tmp_path, flags, variables):
    with start(*flags, **variables) as chat:
        assert "reply 4 at" in chat.enter("a secret")
        chat.type("/bye\r")
        assert chat.wait_for_exit() == 0
    assert not list(tmp_path.iterdir())


def test_a_history_that_cannot_be_written_does_not_end_the_chat(start, tmp_path):
    (tmp_path / "paceline/history").mkdir(parents=True)
    with start() as chat:
        assert "reply 4 at" in chat.enter("the cat")
        assert "Cannot write the history" in chat.text


def test_ctrl_c_ends_the_reply_and_not_the_chat(tiny, tmp_path):
    with Terminal(["run", tiny(context_length=32768), "--temp", 0], tmp_path) as chat:
        before = len(chat.text)
        chat.type("the cat\r")
        chat.wait_until(lambda: len(chat.text) > before + 100)
        chat.type("\x03")
        chat.wait_for_prompt()
        chat.type("never sent\x03")
        chat.wait_for_prompt()
        question, answer = messages(chat, tmp_path)
        assert question["content"] == "the cat"
        assert len(answer["content"]) > 50


def test_a_paste_during_a_reply_waits_whole_and_outlives_ctrl_c(tiny, tmp_path):
    pasted = "Q" * 6000 + "\nZ"
    with Terminal(["run", tiny(context_length=32768), "--temp", 0], tmp_path) as chat:
        before = len(chat.text)
        chat.type("the cat\r")
        chat.wait_until(lambda: len(chat.text) > before + 100)
        chat.type(f"\x1b[200~{pasted}\x1b[201~\x03")
        chat.wait_for_prompt()
        assert b"QQ" not in chat.received.partition(b"[prompt")[0]
        chat.wait_until(lambda: chat.text.endswith("Z"))
        chat.type("\r")
        chat.wait_until(lambda: (tmp_path / "paceline/history").read_text().endswith("+Z\n"))
    assert (tmp_path / "paceline/history").read_text().endswith(f"\n+{'Q' * 6000}\n+Z\n")
