"""The chat page, in Chromium. Set PACELINE_SCREENSHOTS to a folder to save screenshots."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from support.router import no_other_models, running_router
from support.serving import eventually

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync")


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert program and driver, "These tests need chromium and chromedriver on the PATH."
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("--headless", "--disable-gpu", "--no-first-run", "--window-size=1100,760", *QUIET):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    return [element.get_attribute("textContent") for element in find(browser, selector)]


def ask(browser, server, question, *, compare=False):
    browser.get(server.url)
    eventually(lambda: find(browser, "#legend li"))
    if compare:
        find(browser, "#compare")[0].click()
    find(browser, "#prompt")[0].send_keys(question + "\n")


def wait_for_reply(browser):
    eventually(lambda: find(browser, "#send")[0].is_displayed())


def test_a_reply_is_tinted_and_replayed_beside_it_in_light_and_dark(browser, real):
    question = "Repeat this twice: The quick brown fox jumps over the lazy dog."
    ask(browser, real, question, compare=True)
    wait_for_reply(browser)
    drafted, plain = texts(browser, ".text")
    assert drafted == plain != ""
    assert find(browser, ".answer:first-child .text [data-drafter=lookup]")
    assert not find(browser, ".answer:last-child [data-drafter]")
    first, second = texts(browser, ".stats")
    assert "tokens/s" in first
    assert second.endswith("1.00 tokens a step · the same text")

    backgrounds = set()
    for scheme in ("light", "dark"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        backgrounds.add(find(browser, "body")[0].value_of_css_property("background-color"))
        if folder := os.environ.get("PACELINE_SCREENSHOTS"):
            browser.save_screenshot(f"{folder}/{scheme}.png")
    assert len(backgrounds) == 2
    loaded = browser.execute_script(
        "return performance.getEntriesByType('resource').map(e => e.name)"
    )
    assert loaded
    assert all(url.startswith(real.url) for url in loaded)


def test_markup_in_messages_is_shown_as_text(browser, qwen, say):
    say(f"{MARKUP}</think>{MARKUP}")
    ask(browser, qwen, MARKUP)
    wait_for_reply(browser)
    assert texts(browser, ".question, .thinking, .text") == [MARKUP] * 3
    assert not find(browser, "main img, main b")


def test_stop_keeps_the_text_and_frees_the_slot(browser, real, say):
    say("la " * 1900)
    ask(browser, real, "Sing")
    eventually(lambda: any(texts(browser, ".text")))
    find(browser, "#stop")[0].click()
    wait_for_reply(browser)
    eventually(lambda: not real.busy_slots())
    assert 0 < texts(browser, ".text")[0].count("la") < 1900


def test_a_refused_message_is_not_lost(browser, served):
    browser.get(served.url)
    browser.execute_script("document.getElementById('prompt').value = 'x'.repeat(3000)")
    find(browser, "#send")[0].click()
    assert "leaves no room" in eventually(lambda: texts(browser, "#error")[0])
    assert find(browser, "#prompt")[0].get_attribute("value") == "x" * 3000


def test_a_server_of_several_models_lets_the_user_choose(browser, tiny, tmp_path):
    models = tiny(), tiny("qwen2"), tiny("bert")
    with no_other_models(tmp_path), running_router(*models, "-n", 4, "--ignore-eos") as router:
        browser.get(router.url)
        assert eventually(lambda: texts(browser, "#models option")) == ["llama", "qwen2"]
        find(browser, "#models option")[1].click()
        assert router.loaded() == []
        find(browser, "#prompt")[0].send_keys("the\n")
        eventually(lambda: texts(browser, "#model") == ["qwen2 · exact"])
        assert "tokens/s" in texts(browser, ".stats")[0]
        assert router.loaded() == ["qwen2"]
