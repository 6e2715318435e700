"""A GGUF file as plain llama.cpp sees it, with none of Paceline's engine in between."""

import ctypes
import os
from contextlib import contextmanager

import gguf
import numpy as np

from paceline.native.library import llama


@contextmanager
def _load(path, *, vocab_only=False):
    params = llama.llama_model_default_params()
    params.n_gpu_layers, params.vocab_only = 0, vocab_only
    model = llama.llama_model_load_from_file(os.fsencode(path), params)
    assert model, f"libllama cannot load {path}"
    try:
        yield model
    finally:
        llama.llama_model_free(model)


@contextmanager
def _evaluate(path, tokens, *, embeddings=False):
    """Yield a model and a context that has computed an output for each of the tokens."""
    params = llama.llama_context_default_params()
    params.n_ctx, params.n_threads, params.n_threads_batch = 256, 1, 1
    params.embeddings, params.flash_attn_type = embeddings, llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    with _load(path) as model:
        context = llama.llama_init_from_model(model, params)
        batch = llama.llama_batch_init(len(tokens), 0, 1)
        try:
            batch.n_tokens = len(tokens)
            for row, token in enumerate(tokens):
                batch.token[row], batch.pos[row], batch.logits[row] = token, row, True
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            assert llama.llama_decode(context, batch) == 0
            yield model, context
        finally:
            llama.llama_batch_free(batch)
            llama.llama_free(context)


def tokenize(path, text):
    data = text.encode()
    tokens = (llama.llama_token * (len(data) + 8))()
    with _load(path, vocab_only=True) as model:
        vocabulary = llama.llama_model_get_vocab(model)
        count = llama.llama_tokenize(vocabulary, data, len(data), tokens, len(tokens), True, True)
    assert count >= 0
    return tokens[:count]


def file_type(path):
    value = ctypes.create_string_buffer(32)
    with _load(path, vocab_only=True) as model:
        llama.llama_model_meta_val_str(model, b"general.file_type", value, len(value))
    return int(value.value)


def logits(path, tokens):
    """Return the logits after each token."""
    with _evaluate(path, tokens) as (model, context):
        shape = len(tokens), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        return np.ctypeslib.as_array(llama.llama_get_logits(context), shape).copy()


def embedding(path, tokens):
    """Return the tokens' embedding, pooled as the file says."""
    with _evaluate(path, tokens, embeddings=True) as (model, context):
        return llama.llama_get_embeddings_seq(context, 0)[: llama.llama_model_n_embd(model)]


def contents(path):
    """Return a file's metadata, and each tensor's type and data."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items()}
    return metadata, {tensor.name: (tensor.tensor_type, tensor.data) for tensor in reader.tensors}
