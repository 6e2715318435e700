"""Finding where a conversation's messages lie among the tokens of its prompt."""

import bisect
import itertools
import os
import uuid
from collections.abc import Callable, Sequence

from paceline.chat.messages import Message
from paceline.errors import PacelineError
from paceline.native.arrays import Tokens
from paceline.native.vocabulary import Vocabulary

_MARK = uuid.uuid4().hex


def message_boundaries(
    conversation: Sequence[Message],
    render: Callable[[list[Message]], str],
    text: str,
    tokens: Tokens,
    vocabulary: Vocabulary,
) -> list[int]:
    """The lengths at which each content begins, and at which the last message ends. A system
    message's is left out, and so everything up to the first other one, tools too, counts as one."""
    marked = [_marked(message, is_last=message is conversation[-1]) for message in conversation]
    try:
        stretches = render(marked).split(_MARK)
    except PacelineError:
        return []
    # A template that looks at the contents may write something else once they are marked.
    agreed = len(os.path.commonprefix(["".join(stretches).encode(), text.encode()]))  # noqa: RUF071
    offsets = itertools.accumulate(len(stretch.encode()) for stretch in stretches[:-1])
    ends = _token_ends(text.encode(), tokens, vocabulary)
    lengths = [bisect.bisect_right(ends, offset) for offset in offsets if offset <= agreed]
    if (
        lengths
        and lengths[-1] < len(tokens)
        and tokens[lengths[-1]] >= 0
        and vocabulary.ends_generation(int(tokens[lengths[-1]]))
    ):
        lengths[-1] += 1
    return lengths


def turn_ends(tokens: Tokens, vocabulary: Vocabulary) -> list[int]:
    """For a prompt that came without messages: after each token that ends a turn, and its end."""
    ends = set(vocabulary.end_tokens)
    return [*(i + 1 for i, token in enumerate(tokens.tolist()) if token in ends), len(tokens)]


def _marked(message: Message, *, is_last: bool) -> Message:
    """Inside any white space, which templates may strip."""
    content = message.get("content")
    if not isinstance(content, str) or not (core := content.strip()):
        return message
    opening = "" if message["role"] == "system" else _MARK
    return {**message, "content": content.replace(core, opening + core + _MARK * is_last, 1)}


def _token_ends(text: bytes, tokens: Tokens, vocabulary: Vocabulary) -> list[int]:
    """In bytes. A tokenizer may add tokens and spaces that the text lacks, and so do media."""
    ends, end, pieces = [], 0, vocabulary.pieces
    for token in tokens.tolist():
        whole = pieces[token] if 0 <= token < len(pieces) else b""
        for piece in (whole, whole.removeprefix(b" ")):
            if text.startswith(piece, end):
                end += len(piece)
                break
        ends.append(end)
    return ends
