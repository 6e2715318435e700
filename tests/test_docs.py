import re
from pathlib import Path

import pytest

from paceline.options import LoadOptions, RequestOptions
from paceline.options.convert import ConvertOptions
from paceline.options.imatrix import ImatrixOptions
from paceline.options.quantize import QuantizeOptions
from paceline.options.server import ServerOptions
from paceline.options.training import TrainingOptions

DOCS = Path(__file__).parents[1] / "docs"
PAGES = sorted([*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")])


def examples(page):
    """Those marked `py` are fragments."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda x: x.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in examples(page):
        exec(example, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_page_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        text = target.read_text().lower() if anchor else ""
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings)]


@pytest.mark.parametrize(
    ("kind", "page"),
    [
        *((kind, "options") for kind in (LoadOptions, RequestOptions, ServerOptions)),
        *((kind, "toolbox") for kind in (ConvertOptions, QuantizeOptions, ImatrixOptions)),
        (TrainingOptions, "finetune"),
    ],
)
def test_every_option_is_documented_as_its_help_describes_it(kind, page):
    rows = (DOCS / f"{page}.md").read_text().splitlines()
    for name, field in kind.model_fields.items():
        assert any(row.startswith(f"| `{name}`") and field.description in row for row in rows), name
