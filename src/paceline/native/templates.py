"""The chat templates that are built into libllama."""

import ctypes
import uuid
from collections.abc import Sequence
from functools import cache

from paceline.native.library import llama


@cache
def builtin_names() -> tuple[str, ...]:
    names = (ctypes.c_char_p * llama.llama_chat_builtin_templates(None, 0))()
    llama.llama_chat_builtin_templates(names, len(names))
    return tuple(name.decode() for name in names)


def builtin_name(text: str) -> str | None:
    """The name of the template that libllama recognizes by the markers in a text, if any."""
    turns = [("system", "a"), ("user", "b"), ("assistant", "c"), ("user", "d")]
    if (sample := apply_builtin(text, turns, True)) is None:
        return None
    return next((n for n in builtin_names() if apply_builtin(n, turns, True) == sample), None)


def apply_builtin(template: str, turns: Sequence[tuple[str, str]], opens_reply: bool) -> str | None:
    """Write roles and their texts down by a name, or by what a Jinja source resembles. None if
    there is no such template."""
    zero = uuid.uuid4().hex  # a C string cannot hold the real one

    def encode(text: str) -> bytes:
        return text.replace("\0", zero).encode(errors="surrogatepass")

    messages = (llama.llama_chat_message * len(turns))(*(tuple(map(encode, t)) for t in turns))
    arguments = (encode(template), messages, len(turns), opens_reply)
    length = llama.llama_chat_apply_template(*arguments, None, 0)
    if length < 0:
        return None
    buffer = ctypes.create_string_buffer(length + 1)
    llama.llama_chat_apply_template(*arguments, buffer, len(buffer))
    return buffer.raw[:length].decode(errors="surrogatepass").replace(zero, "\0")
