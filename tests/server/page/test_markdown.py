"""The page's Markdown renderer, against markdown-it and against itself fed in pieces."""

import random
import re

from markdown_it import MarkdownIt

RENDER = """
    const { MarkdownView } = await import("./ui/markdown.js");
    return arguments[0].map((text) => [text.length, 1].map((step) => {
        const root = document.createElement("div");
        const view = new MarkdownView(root, (start, end) => [text.slice(start, end)]);
        for (let end = step; end <= text.length; end += step) view.update(text.slice(0, end));
        return root.innerHTML;
    }));
"""
CASES = [
    "# One\n\n## Two *too*\ntext\nmore\n\n---\n\nend",
    "**bold**, *em*, _em_, ***both***, ~~gone~~, `a * b`, ``a ` b`` and \\*not\\*",
    "**bold with *em* and `code`** then *em with **bold** in it*, **a *b***",
    '*a* and *b*, **c** and **d**, **注意**: **"quoted"**, **`code`**',
    "snake_case_name, a * b * c, 2 ** 3, List<String> & **unclosed",
    "[a **link**](https://example.com/a_(b)) here",
    "- a\n- b\n  - c\n  - d\n- e\n\n1. one\n   more\n2. two\n\n   - deep\n\nafter",
    "* Fruit\n    * Apple\n    * Pear\n        * Nashi\n    * Plum\n* Nuts\n\t* Hazel\n\t* Pecan",
    "  - a\n  - b\n\nand\n\n> ```\n> a\n>\n>  b\n> ```\n\n> ```\n> unclosed\nplain",
    '**`**kwargs`**, *see **this***, __two words__, [[1]](http://a.test "title")',
    "> quoted\n> - item\n>\n> > deeper\n\nplain",
    "1. Run\n   ```sh\n   ls *.py\n\n     indented\n   ```\n2. Done",
    "````md\n```\n# inside\n```\n````\n~~~\n**x**\n~~~",
    "| a | b |\n|---|--:|\n| `x` | 1 \\| 2 |\n| **y** | |\n\nafter",
    "text\n\n" * 70 + "1. item\n" * 70 + "\n```\n" + "code\n" * 70 + "```",
    "a\r\n\r\n```\r\nb\r\n```\r\n- c\r\n",
]


def outline(html):
    """The words and the meaningful tags, without those in which two renderers may differ."""
    html = re.sub(r"<figcaption>.*?</figcaption>|</?(span|figure|thead|tbody|p)\b[^>]*>", " ", html)
    html = re.sub(r"<(\w+)[^>]*>", r"<\1>", html).replace("&quot;", '"')
    html = re.sub(r"<em><strong>(\w+)</strong></em>", r"<strong><em>\1</em></strong>", html)
    return re.findall(r"<[^>]+>|[^\s<]+", html)


def test_common_markdown_renders_as_in_markdown_it(page, served):
    page.open(served)
    reference = MarkdownIt(options_update={"html": False}).enable(["table", "strikethrough"])
    for text, (whole, streamed) in zip(CASES, page.run(RENDER, CASES), strict=True):
        assert outline(whole) == outline(reference.render(text)), text
        assert streamed == whole


def test_formulas_paths_and_badly_indented_code_keep_their_characters(page, served):
    texts = [
        r"\( x^2 \) \[ a \\ b \] $\{1,2\}$ $\mathbf{x}_i + \mathbf{y}_{j}$",
        r"x**2 + y**2, P(A)*P(B)*P(C), __init__, C:\Users\_me\.config\*.txt",
        "|x| = 5",
    ]
    code = "def f():\n    pass\n"
    link = "https://a.test/Python_(language)"
    page.open(served)
    rendered = page.run(RENDER, [*texts, f"1. Run\n   ```\n{code}   ```", f"({link})。然后"])
    *plain, block, linked = (whole for whole, _ in rendered)
    assert [re.sub(r"<[^>]*>", "", each) for each in [*plain, block]] == [
        *texts,
        f"Run\nCopy{code}",
    ]
    assert f">{link}</a>" in linked


def test_any_text_keeps_its_words_and_renders_the_same_in_pieces(page, served):
    marks = [
        "\n",
        "\n",
        "\n\n",
        " ",
        "  ",
        "- ",
        "1. ",
        "> ",
        "# ",
        "```",
        "`",
        "*",
        "**",
        "_",
        "|",
        "---",
        "\\",
        "[",
        "]",
        "q",
        "q",
    ]
    generator = random.Random(0)
    texts = ["".join(generator.choices(marks, k=40)) for _ in range(300)]
    texts += ["|q|\n" * 210, "q" * 4100, "> " * 500 + "q", "*q " * 700, "```\n" + "q " * 1100]
    page.open(served)
    for text, (whole, streamed) in zip(texts, page.run(RENDER, texts), strict=True):
        assert streamed == whole, text
        assert re.sub(r"<[^>]*>", "", whole).count("q") == text.count("q"), text
