"""Carrying a conversation's images and audio through its template, which sees only text."""

import logging
import re
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline.errors import PromptError
from paceline.media.medium import Medium
from paceline.media.sources import TEXT_ONLY, Sources
from paceline.native.arrays import Tokens
from paceline.native.vocabulary import Vocabulary
from paceline.options.media import MediaOptions

logger = logging.getLogger(__name__)

SHOWN_MARKER = "<__media__>"


class Attachment(NamedTuple):
    """A medium that a message holds or names. Nothing has been read yet."""

    kind: type[Medium]
    source: Any
    where: str


class Attachments:
    """Each gets a numbered marker that nobody can guess, of letters that no filter escapes."""

    def __init__(self, options: MediaOptions | None) -> None:
        """Without options, the model has no projector."""
        self._options = options
        self._key = secrets.token_hex(16)
        self._attached: list[Attachment] = []

    def marker(self, attachment: Attachment) -> str:
        if self._options is None:
            kind = "an image" if attachment.kind.kind == "image" else "audio"
            raise PromptError(f"{attachment.where} is {kind}, but {TEXT_ONLY}.")
        self._attached.append(attachment)
        return f"{self._key}x{len(self._attached) - 1}x"

    def texts(self, rendered: str) -> list[str]:
        """What lies before, between and after the markers."""
        return self._split(rendered)[::2]

    def media(self, rendered: str) -> list[Medium]:
        """One for each marker, in whatever order and however often the template wrote it."""
        if not (self._options and self._attached):
            return []
        numbers = [int(number) for number in self._split(rendered)[1::2]]
        if dropped := set(range(len(self._attached))).difference(numbers):
            logger.warning("The chat template leaves out %s.", self._attached[min(dropped)].where)
        sources = Sources(self._options)
        media = {n: _opened(self._attached[n], sources) for n in sorted(set(numbers))}
        return [media[number] for number in numbers]

    def _split(self, rendered: str) -> list[str]:
        if not self._attached:
            return [rendered]
        pieces = re.split(rf"{self._key}x(\d{{1,9}})x", rendered, flags=re.IGNORECASE)
        is_cut = any(self._key[:12] in text or self._key[-12:] in text for text in pieces[::2])
        if is_cut or any(int(number) >= len(self._attached) for number in pieces[1::2]):
            raise PromptError("The model's chat template garbles the place of an image or audio.")
        return pieces


def interleaved(
    runs: Sequence[Tokens], media: Sequence[Medium], vocabulary: Vocabulary
) -> list[Tokens | Medium]:
    """A medium between each two runs, and around it all the BOS and EOS that the model asks for."""
    gap = np.array([-1], np.int32)
    whole = vocabulary.with_special(np.concatenate([t for run in runs for t in (gap, run)][1:]))
    first, *later = np.split(whole, np.flatnonzero(whole < 0))
    parts: list[Tokens | Medium] = [first]
    for medium, run in zip(media, later, strict=True):
        parts += [medium, run[1:]]
    return [part for part in parts if isinstance(part, Medium) or len(part)]


def _opened(attachment: Attachment, sources: Sources) -> Medium:
    """Only Python code can give a source that is no string, and that is trusted."""
    kind, source, where = attachment
    try:
        if isinstance(source, kind):
            return source
        return kind(sources.read(source) if isinstance(source, str) else source)
    except PromptError as error:
        raise PromptError(f"{where}: {error}") from None
