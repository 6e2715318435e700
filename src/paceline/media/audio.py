"""Decoding audio."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.errors import PromptError
from paceline.media import formats

_BLOCK_SAMPLES = 1 << 20
_UNKNOWN_FRAMES = 2**63 - 1
_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes a WAV file to a pipe claims this much or more
_LAST_PAGE = 4  # a flag in Ogg's header


def decode_audio(data: bytes, sample_rate: int, max_seconds: float) -> NDArray[np.float32]:
    """float32 mono samples."""
    import soundfile  # type: ignore[import-untyped]
    import soxr  # type: ignore[import-untyped]

    name = formats.name_of(data)
    if name not in formats.AUDIO:
        raise formats.unreadable("audio", name, formats.AUDIO)
    damaged = PromptError(f"The {name} audio is damaged or cut short.")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            rate, frames, blocks = file.samplerate, 0, []
            if file.frames != _UNKNOWN_FRAMES:
                _check_duration(file.frames / rate, max_seconds)
            resampler = soxr.ResampleStream(rate, sample_rate, 1)
            for block in _mono_blocks(file):
                frames += len(block)
                _check_duration(frames / rate, max_seconds)
                blocks.append(block if rate == sample_rate else resampler.resample_chunk(block))
            if _is_cut_short(data, name, has_all_frames=frames >= file.frames):
                raise damaged
    except soundfile.SoundFileError as error:
        raise damaged from error
    blocks.append(resampler.resample_chunk(np.empty(0, np.float32), last=True))
    samples: NDArray[np.float32] = np.concatenate(blocks)
    if not len(samples):
        raise PromptError("The audio is empty.")
    return samples


def _check_duration(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise PromptError(
            f"The audio lasts {seconds:g} seconds, more than audio_max_seconds ({max_seconds:g})."
        )


def _mono_blocks(file: Any) -> Iterator[NDArray[np.float32]]:
    """A block at a time, since many channels at a high rate would not fit in memory."""
    while len(block := file.read(_BLOCK_SAMPLES // file.channels, "float32", always_2d=True)):
        if not np.isfinite(block).all():
            raise PromptError("The audio has samples that are not finite numbers.")
        yield block.clip(-1, 1).mean(axis=1)


def _is_cut_short(data: bytes, name: str | None, *, has_all_frames: bool) -> bool:
    """libsndfile reads what there is of a file, and does not complain."""
    if name == "WAV" and data.startswith(b"RIFF"):
        return len(data) < int.from_bytes(data[4:8], "little") < _UNKNOWN_SIZE
    if name == "Ogg":
        page = data[data.rfind(b"OggS") :]
        if len(page) < 27 or not page[5] & _LAST_PAGE:
            return True
        return len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    if name == "MP3":  # without one of these headers, its length is only an estimate
        return not has_all_frames and _counts_frames(data)
    return not has_all_frames


def _counts_frames(mp3: bytes) -> bool:
    tag = sum(byte << 7 * i for i, byte in enumerate(mp3[9:5:-1])) if mp3[:3] == b"ID3" else 0
    return any(header in mp3[tag : tag + 64] for header in (b"Xing", b"Info"))
