import re
from pathlib import Path

import pytest

from paceline.options import LoadOptions, RequestOptions
from paceline.options.server import ServerOptions

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(
    "page", ["../README", "python", "drafters", "tools", "caches", "embeddings", "memory"]
)
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


@pytest.mark.parametrize("kind", [LoadOptions, RequestOptions, ServerOptions])
def test_every_option_is_documented_as_its_help_describes_it(kind):
    rows = (DOCS / "options.md").read_text().splitlines()
    for name, field in kind.model_fields.items():
        assert any(row.startswith(f"| `{name}`") and field.description in row for row in rows), name
