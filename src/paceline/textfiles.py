"""Reading the text files that users give us, whichever editor or shell saved them."""

from pathlib import Path

from paceline.errors import PacelineError, PromptError

# Legacy code pages are refused, since a wrong guess among them would change the text unnoticed.
_ENCODINGS = (
    *("utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be"),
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

    found = chardet.detect(data, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    # chardet names no encoding for text with many control codes, such as a coloured log.
    encoding = found["encoding"] or "utf-8"

    def refusal(readable_start: str) -> PacelineError:
        line = readable_start.count("\n") + 1
        return error(
            f"Cannot read line {line} of {source}: it is binary, or not UTF-8, UTF-16 or UTF-32 "
            "text; save it as UTF-8."
        )

    try:
        text = data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as cause:
        raise refusal(cause.object[: cause.start].decode(encoding, "replace")) from None
    if "\0" in text:
        raise refusal(text.partition("\0")[0])
    return text if keep_line_ends else text.replace("\r\n", "\n").replace("\r", "\n")
