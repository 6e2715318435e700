"""Read a text file or pipe the same way, whatever editor or shell wrote it."""

import re
from contextlib import suppress

from paceline.errors import PromptError

# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_BYTE_ORDER_MARK = "\ufeff"
_LINE_END = re.compile(r"\r\n?")
# The control codes, less those found in logs: bell to carriage return, Ctrl-Z and escape.
_BINARY = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_NOT_TEXT = re.compile(r"[\x00\udc80-\udcff]")
_LATIN_TO_ARABIC = re.compile(r"[\x00-\u06ff]")


def decode_text(data: bytes, source: str) -> str:
    """The text of UTF-8, UTF-16 or UTF-32 bytes, with no byte-order mark and Unix line ends.

    `source` names the bytes in an error, such as "prompt.txt" or "standard input".
    """
    for encoding in _ENCODINGS:
        with suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            if _is_text(text, encoding):
                return _LINE_END.sub("\n", text.lstrip(_BYTE_ORDER_MARK))
    line = _NOT_TEXT.split(data.decode(errors="surrogateescape"), 1)[0].count("\n") + 1
    raise PromptError(
        f"Cannot read {source}, which is not UTF-8, UTF-16 or UTF-32 text"
        f"{f' (see line {line})' * (line > 1)}; save it as UTF-8."
    )


def _is_text(text: str, encoding: str) -> bool:
    if "\0" in text:
        return False
    if encoding == "utf-8" or text.startswith(_BYTE_ORDER_MARK):
        return True
    return not _BINARY.search(text) and (encoding.startswith("utf-32") or _is_utf16(text))


def _is_utf16(text: str) -> bool:
    """Whether text without a mark was meant so: almost any bytes decode, to a jumble of Chinese."""
    if 2 * len(_LATIN_TO_ARABIC.findall(text)) > len(text):
        return True
    # Other scripts show by whole spaces and line ends. In 8-bit text a stray NUL can make one too,
    # but there the remaining spaces end up as halves of characters, and are frequent.
    half_spaces = text.encode("utf-16-le").count(b" ") - text.count(" ")
    return any(gap in text for gap in " \r\n") and 10 * half_spaces < len(text)
