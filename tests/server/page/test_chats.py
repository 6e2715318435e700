"""What the chat page keeps, and how it meets a server that is not ready, in Chromium."""

import contextlib
import json
import threading
from pathlib import Path
from unittest import mock

import PIL.Image
import pytest
from selenium.webdriver import ActionChains

from paceline.runtime.base import Runtime
from support.projectors import picture, write_pair
from support.router import no_other_models, running_router
from support.serving import eventually, serving

SAMPLE = Path(__file__).with_name("stored_chat.json")  # as the page stored it; it never changes


@pytest.fixture
def requests():
    """The messages and options of each chat request that reaches a server of this process."""
    seen, submit = [], Runtime.submit

    def record(runtime, prompt, options, *arguments, **keywords):
        seen.append(([each["content"] for each in prompt.conversation], options))
        return submit(runtime, prompt, options, *arguments, **keywords)

    with mock.patch.object(Runtime, "submit", record):
        yield seen


@contextlib.contextmanager
def slow_prefill():
    """Hold requests up, before their first token, until the block ends."""
    released, submit = threading.Event(), Runtime.submit

    def wait(*arguments, **keywords):
        released.wait(60)
        return submit(*arguments, **keywords)

    with mock.patch.object(Runtime, "submit", wait):
        try:
            yield
        finally:
            released.set()


def test_chats_the_draft_and_the_settings_survive_a_reload(page, served, requests):
    page.open(served)
    page.type("#prompt", "first")
    page.type("#system", "Be brief.\n")
    page.type("#temperature", "0\n")
    page.type("#length", "5\n")
    assert not requests and not page.texts(".question")
    page.click("#send")
    page.wait()
    (messages, options), *_ = requests
    assert (messages, options.temperature, options.max_tokens) == (["Be brief.", "first"], 0, 5)
    before = page.texts(".question, .text, .stats")
    page.click("#new")
    page.ask("second")
    page.type("#prompt", "unsent")
    page.reload()
    assert page.texts("#chats .open") == ["second", "first"]
    assert page.texts(".question") == ["second"]
    assert [page.value(f"#{id}") for id in ("prompt", "temperature", "length")] == [
        "unsent",
        "0",
        "5",
    ]
    page.click("#chats .open")
    assert page.texts(".question, .text, .stats") == before
    page.click("#send")
    page.wait()
    assert requests[-1][0][1::2] == ["first", "unsent"]


def test_the_sample_of_a_stored_chat_opens_whole(page, served):
    page.open(served)
    script = "await (await import('./ui/storage.js')).write('chats', arguments[0].id, arguments[0])"
    page.run(script, json.loads(SAMPLE.read_text()))
    page.reload()
    page.click("#chats .open")
    assert page.texts(".question, .thinking, .text") == [
        "Hello",
        "Hm.",
        "Hi there",
        "Hm.",
        "Hi there",
    ]
    assert page.texts(".text [data-drafter=lookup]") == [" there"]
    page.click(".previous")
    assert page.texts(".question img, .note") == ["", "Stopped."]


def test_an_invalid_setting_sends_nothing_and_keeps_the_message(page, served, requests):
    page.open(served)
    page.type("#length", "0")
    page.send("the cat")
    assert (page.value("#prompt"), page.focus, requests) == ("the cat", "length", [])


def test_editing_and_regenerating_keep_the_earlier_versions(page, served, requests):
    page.open(served)
    page.ask("one")
    page.ask("two")
    page.click("article:first-child .edit")
    page.type(".editor textarea", " more")
    page.reload()
    page.type(".editor textarea", "\n")
    page.wait()
    assert (page.texts(".question"), requests[-1][0]) == (["one more"], ["one more"])
    page.click(".again")
    page.wait()
    assert requests[-1][1].seed != requests[-2][1].seed
    assert (page.texts(".version"), page.focus) == (["3 of 3"], "prompt")
    page.click(".previous")
    page.click(".previous")
    assert page.texts(".question") == ["one", "two"]


def test_a_message_and_the_next_one_survive_a_stop_during_prefill(page, served, requests):
    page.open(served)
    with slow_prefill():
        page.type("#prompt", "first")
        ActionChains(page.browser).double_click(page.find("#send")).perform()
        page.type("#prompt", "second\n")
        assert page.is_running
        page.click("#stop")
        page.wait()
    assert (page.texts(".question, .note"), page.value("#prompt")) == (
        ["first", "Stopped."],
        "second",
    )
    page.click("#send")
    page.wait()
    assert ["first", "second"] in [messages for messages, _ in requests]


def test_a_new_chat_leaves_the_running_one_whole_and_deleting_can_be_undone(page, served):
    page.open(served)
    with slow_prefill():
        page.send("first")
        page.click("#new")
    page.wait()
    assert (page.texts(".question"), page.value("#prompt")) == ([], "")
    page.click("#chats .delete")
    page.click(".undo")
    page.reload()
    assert page.texts(".question") == ["first"]
    assert "tokens/s" in page.shows(".stats")
    page.click("#chats .delete")
    page.reload()
    assert page.texts("#chats li") == []


def test_a_double_click_deletes_one_chat_and_each_deletion_can_be_undone(page, served):
    page.open(served)
    for text in "abc":
        page.click("#new")
        page.ask(text)
    ActionChains(page.browser).double_click(page.find("#chats li:first-child .delete")).perform()
    assert page.texts("#chats .open") == ["b", "a"]
    page.click("#chats .delete")
    page.click(".undo")
    page.click(".undo")
    assert page.texts("#chats .open") == ["c", "b", "a"]


def test_a_reload_during_a_reply_keeps_it_and_says_so(page, real, say):
    say("la " * 1900)
    page.open(real)
    page.send("Sing")
    page.shows(".text", "la la")
    page.reload()
    assert page.shows(".note").startswith("Interrupted when its page was closed")
    assert "la la" in page.shows(".text")


def test_two_tabs_do_not_overwrite_each_other(page, served):
    page.open(served)
    page.ask("one")
    first_tab = page.browser.current_window_handle
    page.browser.switch_to.new_window("tab")
    page.open(served)
    page.ask("two")
    with slow_prefill():
        page.send("three")
        page.browser.switch_to.window(first_tab)
        page.shows(".question", "three")
        page.click("article:first-child .edit")
        page.type(".editor textarea", "!")
        assert len(page.texts("#chats li")) == 1
        page.send("four")
        eventually(lambda: len(page.texts("#chats li")) == 2)
    page.wait()
    page.reload()
    assert page.texts(".question") == ["two", "three", "four"]
    assert page.value(".editor textarea") == "one!"


def test_a_lost_server_interrupts_the_reply_and_says_what_to_do(page, tiny):
    with running_router(tiny(context_length=32768), "--temp", 0, "--ignore-eos") as server:
        page.open(server)
        page.send("the cat")
        page.shows(".text")
        page.type("#prompt", "typed meanwhile")
        server.process.kill()
        assert "Interrupted. The server cannot be reached. Check" in page.shows(".note", "Inter")
        page.type("#prompt", "\n")
        page.wait()
        assert page.texts(".note")[-1].startswith("The server cannot be reached")
        assert page.texts(".question") == ["the cat", "typed meanwhile"]
        assert page.texts(".again") == ["Regenerate", "Try again"]


def test_a_message_waits_for_a_model_that_is_loading(page, tiny):
    with serving(tiny(), loads=False, max_tokens=4, temperature=0) as server:
        page.open(server)
        assert "The model is loading" in page.shows("#status")
        page.send("the cat")
        page.shows(".note", "will be answered")
        assert not page.texts(".problem")
        server.server.service.load()
        page.shows(".replay")
        assert page.texts("#status") == [""]


def test_a_key_is_asked_for_and_kept_only_by_its_tab(page, tiny):
    with serving(tiny(), api_key="secret", max_tokens=4, temperature=0) as server:
        page.open(server)
        assert "needs its API key" in page.shows("#status")
        page.ask("the cat")
        page.type("#key", "wrong語\n")
        page.shows("#status", "does not accept")
        page.fill("#key", "")
        page.type("#key", "secret\n")
        page.shows("#model")
        page.reload()
        page.click(".again")
        page.shows(".stats", "tokens/s")
        assert "secret" not in page.run("return JSON.stringify(localStorage)")


def test_pictures_go_to_a_model_that_takes_them(page, served, requests, tmp_path):
    write_pair(tmp_path, "qwen2vl")
    PIL.Image.fromarray(picture(0)).save(path := tmp_path / "a.png")
    page.open(served)
    assert not page.find("#attach").is_displayed()
    with serving(tmp_path, max_tokens=4, temperature=0) as server:
        page.open(server)
        assert page.find("#attach").is_displayed()
        page.type("#file", __file__)
        page.shows("#notice", "is not a picture")
        page.type("#file", str(path))
        page.find(".thumbnail")
        page.reload()
        page.ask("What is this?")
        assert [part["type"] for part in requests[-1][0][0]] == ["image_url", "text"]
        assert "not exact" in page.shows(".stats")
        page.reload()
        assert (len(page.texts(".question img")), page.texts(".thumbnail")) == (1, [])
        PIL.Image.new("RGB", (4096, 200)).save(large := tmp_path / "large.bmp")
        page.type("#file", str(large))
        assert eventually(lambda: page.find(".thumbnail img").get_property("naturalWidth")) == 2048


def test_a_server_of_several_models_lets_the_user_choose(page, tiny, tmp_path):
    models = tiny(), tiny("qwen2"), tiny("bert")
    with no_other_models(tmp_path), running_router(*models, "-n", 4, "--temp", 0) as router:
        page.open(router)
        assert page.texts("#models option") == ["llama", "qwen2"]
        page.click("#models option")
        page.reload()
        assert (page.value("#models"), router.loaded()) == ("qwen2", [])
        page.ask("the")
        page.shows(".replay")
        assert router.loaded() == ["qwen2"]
