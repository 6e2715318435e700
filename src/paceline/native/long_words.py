"""Guarding libllama's tokenizer against very long words.

For many vocabularies it finds words with std::regex, which recurses once for each character: some
20,000 spaces overflow an ordinary stack. Merging a word then takes 100 times its size in memory.
"""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from paceline.errors import PromptError

_Result = TypeVar("_Result")

LONGEST_WORD = 500_000  # characters
SAFE_WORD = 2000  # characters, which fit any thread's stack
# Measured at up to 900 on x86-64, and one match may take a word and the line breaks after it.
_STACK_BYTES_PER_CHARACTER = 2048

# Unicode's whitespace, as in libllama. Python's \s has four more.
_SPACES = r" \t-\r\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
# Every pre-tokenizer's words are made of runs of these.
_KINDS = (
    f"[{_SPACES}]",
    f"[^{_SPACES}()|.,!?]",  # letters or digits, and for BLOOM most punctuation too
    f"[^{_SPACES}A-Za-z0-9]",  # punctuation
    r"[\r\n/]",  # which GPT-4o's joins to the punctuation before it
)
# The look-behind keeps the search from starting again within a run.
_LONG_WORDS = [re.compile(f"{kind}(?<!{kind}{{2}}){kind}{{{SAFE_WORD},}}") for kind in _KINDS]
_stack_size_lock = threading.Lock()


def stack_needed(text: str) -> int:
    """The bytes of stack that tokenizing may take, or 0 if any thread has enough.

    Raises PromptError if a word or a run of whitespace is longer than LONGEST_WORD.
    """
    words = (word for pattern in _LONG_WORDS for word in pattern.finditer(text))
    longest = max((word.end() - word.start() for word in words), default=0)
    if longest > LONGEST_WORD:
        raise PromptError(
            f"The text has a word or a run of whitespace of {longest:,} characters; "
            f"the most that can be tokenized is {LONGEST_WORD:,}."
        )
    return longest * _STACK_BYTES_PER_CHARACTER


def call_with_stack(size: int, work: Callable[[], _Result]) -> _Result:
    """Run `work` on a thread with a stack of that size. Only the used part takes memory."""
    with ThreadPoolExecutor(1) as executor:
        with _stack_size_lock:
            previous = threading.stack_size(((size >> 20) + 1) << 20)  # in whole pages
            try:
                future = executor.submit(work)
            finally:
                threading.stack_size(previous)
        return future.result()
