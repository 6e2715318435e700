import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.errors import PromptError
from paceline.toolbox.text import decode_text

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
PROMPTS = [
    "",
    "a",
    "Why is the sky blue?\n\n\tBe brief.\n",
    "Ça coûte 5 € 🙂",
    "Привет",
    "आकाश नीला क्यों है",
    "一天有几个小时\n",
    "\x1b[31mfailed\x1b[0m\x0c\n",
]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
def test_every_way_of_saving_a_prompt_reads_alike(encoding, mark, line_end):
    saved = [(mark + prompt.replace("\n", line_end)).encode(encoding) for prompt in PROMPTS]
    assert [decode_text(data, "prompt.txt") for data in saved] == PROMPTS


printable_text = st.text(st.characters(exclude_categories=["C"]) | st.sampled_from(" \n\t"))


@given(printable_text)
def test_clean_utf8_is_unchanged(text):
    assert decode_text(text.encode(), "prompt.txt") == text


@given(printable_text, st.sampled_from(ENCODINGS))
def test_a_mark_settles_the_encoding(text, encoding):
    assert decode_text(f"\ufeff{text}".encode(encoding), "prompt.txt") == text


@pytest.mark.parametrize(
    "data",
    [
        pytest.param("Un café, merci".encode("cp1252"), id="windows-1252"),
        pytest.param("こんにちは".encode("shift-jis"), id="shift-jis"),
        pytest.param("\ufeffcut short".encode("utf-16-le")[:-1], id="half a character"),
        pytest.param(b"first\0second", id="nul in ascii"),
        pytest.param(b"Why is the sky blue?!\0\nBe brief.", id="nul beside a line end"),
        pytest.param(bytes(64), id="zeros"),
        pytest.param(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", id="png"),
        pytest.param(gzip.compress(b"Why is the sky blue?", mtime=0), id="gzip"),
    ],
)
def test_other_bytes_are_refused_with_the_source_and_the_fix(data):
    with pytest.raises(PromptError, match=r"standard input.*save it as UTF-8\.$"):
        decode_text(data, "standard input")
