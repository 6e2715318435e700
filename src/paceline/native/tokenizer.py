"""A GGUF file's tokenizer and chat template, without its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline.errors import ModelError
from paceline.native.library import llama
from paceline.native.log import capture_log
from paceline.native.vocabulary import Vocabulary


@contextmanager
def open_tokenizer(path: Path) -> Iterator[tuple[Vocabulary, str | None]]:
    params = llama.llama_model_default_params()
    params.vocab_only = True
    with capture_log() as log:
        model = llama.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise ModelError(f"Cannot load the model's tokenizer: {log.reason}.")
    try:
        source: bytes | None = llama.llama_model_chat_template(model, None)
        template = source.decode(errors="replace") if source else None
        yield Vocabulary.of(model), template
    finally:
        llama.llama_model_free(model)
