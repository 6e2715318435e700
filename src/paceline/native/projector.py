"""A multimodal projector (libmtmd), which turns images and audio into input embeddings."""

import ctypes
import importlib
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.errors import GenerationError, ModelError, PromptError
from paceline.native.arrays import FloatArray, Tokens
from paceline.native.batch import MediaEmbeddings
from paceline.native.library import llama
from paceline.native.log import CapturedLog, capture_log, install_log
from paceline.native.model import Model
from paceline.native.params import thread_counts
from paceline.options import LoadOptions

# Not a plain import, which would load libllama before `bindings` has checked the CPU.
mtmd = importlib.import_module("paceline_libs.mtmd_cpp")

# The only text that libmtmd is ever given, so a user's text cannot inject a marker.
_MEDIA_MARKER = b"<__media__>"

install_log(mtmd.mtmd_helper_log_set)


class MediaChunk:
    """The unit that a projector encodes at once: an image, a tile of one, or a span of audio."""

    def __init__(self, projector: "Projector", chunk: Any) -> None:
        self._projector = projector
        self._chunk = mtmd.mtmd_input_chunk_copy(chunk)
        self._free_chunk = weakref.finalize(self, mtmd.mtmd_input_chunk_free, self._chunk)
        self._free_chunk.atexit = False
        self.num_tokens: int = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        self.positions: int = mtmd.mtmd_input_chunk_get_n_pos(chunk)
        self.is_causal = not mtmd.mtmd_decode_use_non_causal(projector.handle, chunk)
        # Some M-RoPE sections move with the chunk's place in the prompt, and others do not.
        self._positions_at_zero = self._positions_from(0)
        self._position_steps = self._positions_from(1) - self._positions_at_zero
        self.rows: FloatArray | None = None
        """The embeddings, with the shape [num_tokens, width], or None until `encode` has run."""

    def encode(self) -> None:
        """Compute the embeddings once, and free the pixels or spectrogram. Compute thread only."""
        if self.rows is not None:
            return
        handle = self._projector.handle
        with CapturedLog() as log:
            if mtmd.mtmd_encode_chunk(handle, self._chunk):
                raise GenerationError(f"The projector failed: {log.reason}.")
        shape = self.num_tokens, self._projector.width
        self.rows = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(handle), shape).copy()
        self._free_chunk()

    def part(self, start: int, tokens: slice) -> MediaEmbeddings:
        """Return the embeddings in the slice `tokens`, if the chunk begins at position `start`."""
        assert self.rows is not None
        positions = self._positions_at_zero[:, tokens] + start * self._position_steps[:, tokens]
        return MediaEmbeddings(self.rows[tokens], positions, self.is_causal)

    def _positions_from(self, start: int) -> NDArray[np.int32]:
        image = mtmd.mtmd_input_chunk_get_tokens_image(self._chunk)
        if not image or not mtmd.mtmd_decode_use_mrope(self._projector.handle):
            return np.tile(np.arange(start, start + self.num_tokens, dtype=np.int32), (4, 1))
        positions = (mtmd.mtmd_decoder_pos * self.num_tokens)()
        mtmd.mtmd_helper_image_get_decoder_pos(image, start, positions)
        t, x, y, z = np.frombuffer(memoryview(positions), np.int32).reshape(-1, 4).T
        return np.stack([t, y, x, z])


class Projector:
    """A loaded mmproj file, which splits images and audio into chunks to encode.

    Any thread may split media. Close the projector before its model.
    """

    def __init__(self, path: Path, model: Model, options: LoadOptions) -> None:
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = self.on_gpu = model.on_gpu and options.mmproj_offload
        params.n_threads = thread_counts(options)[1]
        params.print_timings = False
        params.media_marker = _MEDIA_MARKER
        params.image_min_tokens = options.image_min_tokens or -1
        params.image_max_tokens = options.image_max_tokens or -1
        with capture_log() as log:
            self.handle = mtmd.mtmd_init_from_file(os.fsencode(path), model.handle, params)
        self._mismatch_message = f"The projector {path} does not fit {model.files.paths[0].name}"
        if not self.handle:
            raise ModelError(f"{self._mismatch_message}: {log.reason}.")
        self.width: int = llama.llama_model_n_embd_inp(model.handle)
        self.sample_rate: int = mtmd.mtmd_get_audio_sample_rate(self.handle)
        supports = {"image": mtmd.mtmd_support_vision, "audio": mtmd.mtmd_support_audio}
        self.modalities = tuple(name for name, check in supports.items() if check(self.handle))

    def split_image(self, pixels: NDArray[np.uint8]) -> list[Tokens | MediaChunk]:
        """Split an RGB image into chunks, with the tokens that the model expects around them."""
        height, width, _ = pixels.shape
        data = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        return list(self._split(mtmd.mtmd_bitmap_init(width, height, data)))

    def split_audio(self, samples: NDArray[np.float32]) -> list[Tokens | MediaChunk]:
        """Split mono audio into chunks, with the tokens that the model expects around them."""
        # Some of libmtmd's spectrograms abort on less than a few frames.
        samples = np.pad(samples, (0, max(0, self.sample_rate // 10 - len(samples))))
        data = samples.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        return list(self._split(mtmd.mtmd_bitmap_init_from_audio(len(samples), data)))

    def self_test(self) -> None:
        """Preprocess a blank image and audio clip, to reveal faults that loading does not."""
        if "image" in self.modalities:
            self.split_image(np.zeros((64, 128, 3), np.uint8))
        if "audio" in self.modalities:
            self.split_audio(np.zeros(self.sample_rate, np.float32))

    def _split(self, bitmap: Any) -> Iterator[Tokens | MediaChunk]:
        with ExitStack() as cleanup:
            cleanup.callback(mtmd.mtmd_bitmap_free, bitmap)
            chunks = mtmd.mtmd_input_chunks_init()
            cleanup.callback(mtmd.mtmd_input_chunks_free, chunks)
            text = mtmd.mtmd_input_text(_MEDIA_MARKER, len(_MEDIA_MARKER), False, True)
            bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
            with capture_log() as log:
                if mtmd.mtmd_tokenize(self.handle, chunks, ctypes.byref(text), bitmaps, 1):
                    raise PromptError(f"The projector cannot take this input: {log.reason}.")
            for index in range(mtmd.mtmd_input_chunks_size(chunks)):
                chunk, count = mtmd.mtmd_input_chunks_get(chunks, index), ctypes.c_size_t()
                if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                    tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
                    ids = tokens[: count.value]
                    if min(ids, default=0) < 0:
                        raise PromptError(
                            f"{self._mismatch_message}: it wraps media in tokens that the "
                            "vocabulary lacks."
                        )
                    yield np.array(ids, np.int32)
                elif mtmd.mtmd_input_chunk_get_n_tokens(chunk):
                    yield MediaChunk(self, chunk)

    def close(self) -> None:
        if self.handle:
            mtmd.mtmd_free(self.handle)
        self.handle = None
