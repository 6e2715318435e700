"""Reading the text files that users give us, whichever editor or shell saved them."""

import io
import logging
from pathlib import Path

from paceline.errors import PacelineError, PromptError

logger = logging.getLogger(__name__)

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    # One Windows code page for each major script. With more, chardet misread short Western texts.
    *("cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "big5hkscs"),
)


def read_text(
    path: Path, *, keep_line_ends: bool = False, error: type[PacelineError] = PromptError
) -> str:
    """The text of a file, as `decode_text` gives it. Any failure is raised as `error`."""
    try:
        data = path.read_bytes()
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from None
    return decode_text(data, str(path), keep_line_ends=keep_line_ends, error=error)


def decode_text(
    data: bytes,
    source: str,
    *,
    keep_line_ends: bool = False,
    error: type[PacelineError] = PromptError,
) -> str:
    """The text of these bytes, without a byte-order mark, and by default with Unix line ends.

    `source` names them in messages, as in "prompt.txt" or "standard input".
    """
    import chardet  # it takes 60 ms, and most programs read no file

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    # chardet names no encoding for text with many control codes, such as a coloured log.
    encoding = found["encoding"] or "utf-8"
    newline = "" if keep_line_ends else None
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding, newline=newline).read()
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise error(f"Cannot read {source}: it is binary, or damaged; give text, saved as UTF-8.")
    if not encoding.lower().startswith(("utf", "ascii")):
        logger.warning("%s is not Unicode, and is read as %s.", source, encoding)
    return text.lstrip("\ufeff")
