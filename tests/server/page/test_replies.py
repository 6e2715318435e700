"""How the chat page shows a reply, in Chromium."""

import time
from unittest import mock

import pytest
from selenium.webdriver import Keys

from paceline.engine.request import Request
from paceline.speculative.registry import DRAFTERS
from support.serving import eventually, serving
from support.steering import FIXED_DRAFTS

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
DISTANCE_FROM_END = "return log.scrollHeight - log.scrollTop - log.clientHeight"


def test_a_reply_is_tinted_and_has_its_own_replay(page, real):
    page.open(real)
    page.ask("Repeat this twice: The quick brown fox jumps over the lazy dog.")
    page.ask("Thank you.")
    page.click("article:first-child .replay")
    page.wait()
    drafted, plain, _ = page.texts(".text")
    assert drafted == plain != ""
    assert not page.texts(".compared .answer:last-child [data-drafter]")
    first, second, _ = page.texts(".stats")
    assert "drafted tokens accepted" in first
    assert "the same textspeculation was" in second
    assert "copies text" in page.texts("#legend")[0]

    def tint():
        return page.find(".text [data-drafter=lookup]").value_of_css_property("background-color")

    on = tint()
    page.click("#tints")
    page.reload()
    assert tint() == "rgba(0, 0, 0, 0)" != on
    loaded = page.run("return performance.getEntriesByType('resource').map(e => e.name)")
    assert loaded
    assert all(url.startswith(real.url) for url in loaded)


def test_each_drafter_has_a_tint_in_light_and_dark(page, tiny):
    drafts = {"spec_type": "draft-simple", "spec_draft_model": tiny(), "spec_adaptive": False}
    with serving(tiny(), max_tokens=8, temperature=0, **drafts) as server:
        page.open(server)
        page.ask("the cat")
    assert page.texts(".text [data-drafter=draft-simple]")
    script = """
        const { legendItem } = await import("./ui/tints.js");
        const legend = document.getElementById("legend");
        legend.replaceChildren(...arguments[0].map(legendItem));
        return [...legend.querySelectorAll("span")].map((e) => getComputedStyle(e).backgroundColor);
    """
    seen = set()
    for scheme in ("light", "dark"):
        page.emulate(scheme=scheme)
        colours = dict(zip(names := [*DRAFTERS, "own"], page.run(script, names), strict=True))
        heads = {colours.pop(name) for name in DRAFTERS if DRAFTERS[name].startswith("heads")}
        seen |= heads | set(colours.values())
    assert len(seen - {"rgba(0, 0, 0, 0)"}) == 2 * (len(colours) + 1)


def test_without_drafters_the_page_claims_no_speculation(page, tiny):
    with serving(tiny(), spec_type="none", max_tokens=8, temperature=0) as server:
        page.open(server)
        page.ask("the cat")
        shown = page.find("body").text.lower()
    assert "tokens/s" in shown
    assert not any(word in shown for word in ("specul", "draft", "tint", "per pass", "as fast"))


def test_markup_stays_text_and_nothing_remote_is_loaded(page, qwen, say):
    links = "![a](http://127.0.0.1:9/a.png) [b](javascript:alert(1))"
    say(f"{MARKUP}</think>{MARKUP}\n{links}")
    page.open(qwen)
    page.ask(MARKUP)
    assert page.texts(".question, .thinking, .text .line:first-child") == [
        MARKUP,
        MARKUP,
        MARKUP + "\n",
    ]
    assert page.texts("#chats .open") == [MARKUP]
    assert not page.texts("body img, main b, nav b")
    assert page.texts("main a") == ["a"]


def test_thinking_is_open_until_the_answer_begins(page, qwen, say):
    say("hm " * 2000)
    page.open(qwen)
    page.fill("#length", "6000")
    sample_next = Request.sample_next

    def slowly(request, logits):
        time.sleep(0.01)
        return sample_next(request, logits)

    with mock.patch.object(Request, "sample_next", slowly):
        page.send("Think")
        eventually(lambda: page.find(".thinking").is_displayed())
        page.click("#stop")
    say("Hmm.\n" * 80 + "</think>Yes.")
    page.click(".again")
    page.wait()
    thinking, text = page.texts(".thinking, .text")
    assert (thinking.split(), text) == (["Hmm."] * 80, "Yes.")
    assert not page.find(".thinking").is_displayed()
    page.click(".answer summary")
    assert page.find(".thinking").is_displayed()
    assert page.run("await new Promise((done) => setTimeout(done, 100)); return log.scrollTop") == 0


def test_code_is_copied_as_the_model_wrote_it(page, qwen, say):
    code = "def f(*a, **b):\n\n\treturn '<b>'  # *é*"
    say(
        f"</think>1. Run:\n   ```python\n   {code.replace(chr(10), chr(10) + '   ')}\n   ```\nDone."
    )
    page.open(qwen)
    page.ask("Code")
    page.click("figure .copy")
    page.shows("figure .copy", "Copied")
    page.type("#prompt", Keys.CONTROL + "v")
    assert page.value("#prompt") == code


@pytest.mark.parametrize("unit", ["la ", "- **an** item\n", "```\n" + "x = 1\n" * 900])
def test_a_late_token_redraws_no_more_than_an_early_one(page, qwen, say, unit):
    say("</think>" + unit * (7000 // len(unit) + 1) * 3)
    page.open(qwen)
    page.fill("#length", "5000")
    page.ask("Go on")
    assert "length limit of 5000 tokens" in page.shows(".note")
    assert page.texts(".text [data-drafter]")
    assert page.run(DISTANCE_FROM_END) < 2
    # The stored reply again, a few characters at a time, counting the characters that are redrawn.
    script = """
        const { MarkdownView } = await import("./ui/markdown.js");
        const [chat] = await (await import("./ui/storage.js")).readAll("chats");
        const text = chat.turns[0].reply.answer.text.repeat(2), counts = [];
        const view = new MarkdownView(document.createElement("div"), (start, end) => {
            counts[counts.length - 1] += end - start;
            return [text.slice(start, end)];
        });
        for (let end = 3; end < text.length; end += 3) {
            counts.push(0);
            view.update(text.slice(0, end));
        }
        return counts;
    """
    counts = page.run(script)
    assert len(counts) > 2000
    assert max(counts[1000:]) <= max(counts[:1000]) + 10


@pytest.mark.parametrize("stop", ["button", "escape"])
def test_stop_keeps_the_text_frees_the_slot_and_returns_the_focus(page, real, say, stop):
    say("la " * 1900)
    page.open(real)
    page.send("Sing")
    page.shows(".text", "la")
    if stop == "button":
        page.click("#stop")
    else:
        page.type("#temperature", Keys.ESCAPE)
    page.wait()
    eventually(lambda: not real.busy_slots())
    assert 0 < page.texts(".text")[0].count("la") < 1900
    assert (page.texts(".note"), page.focus) == (
        ["Stopped."],
        "prompt" if stop == "button" else "temperature",
    )
    page.click(".replay")
    page.shows(".stats", "the same text")


def test_a_phone_follows_the_stream_and_has_large_controls(page, real, say):
    say("A long line of words that wraps.\n\n```\n" + "wide " * 30 + "\n```\n" + "line\n" * 900)
    page.emulate(width=390)
    page.open(real)
    page.send("Go")
    eventually(lambda: len(page.texts(".line")) > 60)
    assert eventually(lambda: page.run(DISTANCE_FROM_END) < 2) and page.is_running
    page.run("document.getElementById('log').scrollTop = 0")
    eventually(lambda: len(page.texts(".line")) > 120)
    assert page.run("return document.getElementById('log').scrollTop") == 0
    page.click("#stop")
    page.click("#menu")
    script = """
        return [...document.querySelectorAll("button, summary, select, textarea, label")]
            .map((e) => e.getBoundingClientRect()).filter((box) => box.width)
            .map((box) => [Math.min(box.width, box.height), box.right]);
    """
    sizes, right_edges = zip(*page.run(script), strict=True)
    assert (len(sizes) > 12, min(sizes) >= 44, max(right_edges) <= 390) == (True, True, True)
    assert page.run("return document.documentElement.scrollWidth") == 390


def test_a_full_context_says_what_to_do(page, tiny):
    with serving(tiny(), ctx_size=256, ignore_eos=True, temperature=0, **FIXED_DRAFTS) as server:
        page.open(server)
        page.ask("x" * 3000)
        assert "The context is full" in page.shows(".note.problem", "Start a new chat")
        page.ask("the cat")
        assert "the context is full. Start a new chat" in page.shows(".note", "Cut off")
        assert page.texts(".question") == ["x" * 3000, "the cat"]
