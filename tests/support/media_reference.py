"""A prompt with media as plain libmtmd evaluates it, with none of Paceline's engine in between."""

import ctypes
import os
from contextlib import ExitStack

import numpy as np


def reference_logits(model_path, projector_path, parts, **projector_params):
    """Return the logits after `parts`: token ids, uint8 images [h, w, 3] and float32 samples.

    No BOS is added, but each media item gets the tokens that libmtmd puts around it. The keywords
    set fields of `mtmd_context_params`, such as `image_max_tokens`.
    """
    with ExitStack() as stack:
        evaluator = _Evaluator(stack, model_path, projector_path, projector_params)
        for part in parts:
            if isinstance(part, np.ndarray) and part.dtype in (np.uint8, np.float32):
                evaluator.eval_media(np.ascontiguousarray(part))
            else:
                evaluator.eval_tokens(part)
        return evaluator.logits()


class _Evaluator:
    def __init__(self, stack, model_path, projector_path, projector_params):
        # OpenMP counts the cores when it is loaded, which must follow the workers' choice of them.
        from paceline.native.library import llama
        from paceline.native.projector import mtmd

        self._stack, self._llama, self._mtmd = stack, llama, mtmd
        params = llama.llama_model_default_params()
        params.n_gpu_layers, params.use_extra_bufts = 0, False
        model = llama.llama_model_load_from_file(os.fsencode(model_path), params)
        self._own(model, llama.llama_model_free)
        self._vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

        params = llama.llama_context_default_params()
        params.n_ctx = params.n_batch = self._batch_size = 2048
        params.n_threads = params.n_threads_batch = 1
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = self._own(llama.llama_init_from_model(model, params), llama.llama_free)

        params = mtmd.mtmd_context_params_default()
        fields = {"use_gpu": False, "warmup": False, "print_timings": False, "n_threads": 1}
        for name, value in (fields | projector_params).items():
            setattr(params, name, value)
        projector = mtmd.mtmd_init_from_file(os.fsencode(projector_path), model, params)
        self._projector = self._own(projector, mtmd.mtmd_free)
        self._position = llama.llama_pos(0)
        self._has_logits = False

    def eval_tokens(self, tokens):
        llama = self._llama
        batch = llama.llama_batch_init(len(tokens), 0, 1)
        self._stack.callback(llama.llama_batch_free, batch)
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row] = token, self._position.value + row
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            batch.logits[row] = row == len(tokens) - 1
        assert llama.llama_decode(self._context, batch) == 0
        self._position.value += len(tokens)
        self._has_logits = True

    def eval_media(self, values):
        mtmd = self._mtmd
        data = values.ctypes.data_as(ctypes.POINTER(np.ctypeslib.as_ctypes_type(values.dtype)))
        if values.dtype == np.uint8:
            bitmap = mtmd.mtmd_bitmap_init(values.shape[1], values.shape[0], data)
        else:
            bitmap = mtmd.mtmd_bitmap_init_from_audio(values.size, data)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(self._own(bitmap, mtmd.mtmd_bitmap_free))
        chunks = self._own(mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_chunks_free)
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        assert mtmd.mtmd_tokenize(self._projector, chunks, ctypes.byref(text), bitmaps, 1) == 0
        status = mtmd.mtmd_helper_eval_chunks(
            *(self._projector, self._context, chunks, self._position.value, 0, self._batch_size),
            *(True, ctypes.byref(self._position)),
        )
        assert status == 0
        last = mtmd.mtmd_input_chunks_get(chunks, mtmd.mtmd_input_chunks_size(chunks) - 1)
        self._has_logits = mtmd.mtmd_input_chunk_get_type(last) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT

    def logits(self):
        assert self._has_logits, "libmtmd gives no logits for media embeddings; end with a token"
        row = self._llama.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(row, (self._vocabulary_size,)).copy()

    def _own(self, handle, free):
        assert handle, f"There is nothing for {free.__name__} to free; the log says why"
        self._stack.callback(free, handle)
        return handle
