"""What a reply has to say next: by its grammar, or because its thinking is cut short."""

import codecs
import time
from collections import deque
from collections.abc import Sequence

import numpy as np
import regex
from numpy.typing import NDArray

from paceline.errors import DeadEndError, OptionError
from paceline.native.arrays import Tokens
from paceline.options.constraints import Trigger
from paceline.sampling.budget import ThinkingBudget
from paceline.sampling.lexicon import Lexicon
from paceline.sampling.matcher import Matcher

Mask = NDArray[np.bool_]

# A pattern is the user's, and could hold every request up. It has this much at most, which
# each token tops up.
_TRIGGER_SECONDS, _TRIGGER_SECONDS_PER_TOKEN = 0.5, 0.005


class Constraint:
    """`mask` and `advance` follow the tokens that are kept. The methods that take a history look
    ahead along a draft, and cannot change the reply."""

    def __init__(
        self,
        lexicon: Lexicon,
        prompt_length: int,
        matcher: Matcher | None,
        triggers: Sequence[Trigger] = (),
        budget: ThinkingBudget | None = None,
    ) -> None:
        self.budget = budget
        self._lexicon = lexicon
        self._kept = prompt_length
        self._matcher = matcher
        self._triggers = [_compile(trigger) for trigger in triggers] if matcher else []
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._untriggered_text = ""
        self._trigger_seconds = _TRIGGER_SECONDS
        self._script: deque[int] = deque()

    @property
    def _active(self) -> Matcher | None:
        return None if self._triggers else self._matcher

    def begin_step(self) -> bool:
        """Whether the request can take part in this step: not while its mask is being computed."""
        if self._matcher:
            self._matcher.begin_step()
        return self.is_ready()

    def is_ready(self) -> bool:
        """Whether `mask` would return at once."""
        return not self._active or self._active.is_ready()

    def release(self) -> None:
        """Give the matcher's worker back. If the request goes on, it takes another."""
        if self._matcher:
            self._matcher.release()

    def mask(self) -> Mask | None:
        """The tokens that may come next, or None for all."""
        if self.budget and not self._script and (ending := self.budget.take_ending()):
            self._script.extend(self._lexicon.tokenize(ending))
        if self._script:
            return np.equal(np.arange(self._lexicon.vocabulary.size), self._script[0])
        return self._unpacked(self._active.mask()) if self._active else None

    def advance(self, token: int) -> None:
        self._kept += 1
        if self._script:
            self._script.popleft()
        was_thinking = self.budget and self.budget.is_thinking
        if self.budget:
            self.budget.add(self._lexicon.piece(token))
        if not self._matcher or self._lexicon.vocabulary.ends_generation(token):
            return
        if not self._triggers:
            self._matcher.consume([token])
        elif not was_thinking:
            self._watch_for_trigger(self._matcher, token)

    def allows(self, history: Tokens, token: int) -> bool:
        if self._has_ended(history):
            return False
        if (scripted := self._scripted(history)) is not None:
            return token == scripted
        bits = self._bits_after(history)
        return not bits or bool(bits[token // 8] >> token % 8 & 1)

    def forced(self, history: Tokens) -> int | None:
        """The only token of text that can come next, if there is one."""
        if (scripted := self._scripted(history)) is not None:
            return scripted
        bits = int.from_bytes(self._bits_after(history) or b"", "little")
        token = bits.bit_length() - 1
        is_text = bits.bit_count() == 1 and not self._lexicon.vocabulary.ends_generation(token)
        return token if is_text else None

    def mask_after(self, history: Tokens) -> Mask | None:
        bits = self._bits_after(history)
        return self._unpacked(bits) if bits else None

    def _bits_after(self, history: Tokens) -> bytes | None:
        if not self._active or self._has_ended(history):
            return None
        return self._active.mask_after(history[self._kept :].tolist())

    def _has_ended(self, history: Tokens) -> bool:
        return any(map(self._lexicon.vocabulary.ends_generation, history[self._kept :].tolist()))

    def _scripted(self, history: Tokens) -> int | None:
        ahead = len(history) - self._kept
        return self._script[ahead] if ahead < len(self._script) else None

    def _unpacked(self, bits: bytes) -> Mask:
        size = self._lexicon.vocabulary.size
        packed = np.frombuffer(bits, np.uint8)
        return np.unpackbits(packed, count=size, bitorder="little").view(np.bool_)

    def _watch_for_trigger(self, matcher: Matcher, token: int) -> None:
        """The grammar takes over from the start of the trigger, or of its first group."""
        self._untriggered_text += self._decoder.decode(self._lexicon.piece(token))
        text = self._untriggered_text
        earned = self._trigger_seconds + _TRIGGER_SECONDS_PER_TOKEN
        self._trigger_seconds = min(earned, _TRIGGER_SECONDS)
        found = [self._search(trigger, text) for trigger in self._triggers]
        starts = [m.start(1 if m.lastindex and m[1] else 0) for m in found if m]
        if starts and not self._decoder.getstate()[0]:
            self._triggers = []
            matcher.consume(self._lexicon.greedy(text[min(starts) :]))

    def _search(self, trigger: regex.Pattern[str], text: str) -> regex.Match[str] | None:
        started = time.thread_time()
        try:
            return trigger.search(text, timeout=max(self._trigger_seconds, 0.001))
        except TimeoutError:
            raise DeadEndError("A pattern in grammar_triggers takes too long.") from None
        finally:
            self._trigger_seconds -= time.thread_time() - started


def _compile(trigger: Trigger) -> regex.Pattern[str]:
    if trigger.type in ("token", "word"):
        return regex.compile(regex.escape(trigger.value))
    if regex.search(r"\{\d*,?\d{3}", trigger.value) or trigger.value.count("{") > 3:
        # Compiling spells counted repetitions out, and no timeout covers that.
        raise OptionError("Invalid grammar_triggers: a pattern repeats too much.")
    try:
        is_whole = trigger.type == "pattern_full"
        return regex.compile(rf"\A(?:{trigger.value})\Z" if is_whole else trigger.value)
    except (regex.error, RecursionError, ValueError) as error:
        raise OptionError(f"Invalid grammar_triggers: {error}.") from None
