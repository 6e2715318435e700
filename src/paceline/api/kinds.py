"""Choosing the runtime for a model."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from paceline.api.blueprint import NoMemoryError
from paceline.api.diffusion_runtime import DiffusionRuntime
from paceline.api.embedding_runtime import EmbeddingRuntime
from paceline.api.loading import find_target
from paceline.api.runtime import Runtime
from paceline.api.text_runtime import TextRuntime
from paceline.diffusion.families import FAMILIES
from paceline.drafting.protocol import Drafter
from paceline.native.header import ModelFiles
from paceline.options import LoadOptions, RequestOptions

Result = TypeVar("Result")


def open_runtime(
    options: LoadOptions, defaults: RequestOptions, drafters: Sequence[Drafter] = ()
) -> Runtime:
    files = find_target(options)
    return with_kind(files, options, lambda kind: kind(files, options, defaults, drafters))


def with_kind(
    files: ModelFiles, options: LoadOptions, use: Callable[[type[Runtime]], Result]
) -> Result:
    if files.architecture in FAMILIES:
        return use(DiffusionRuntime)
    if not (options.rerank or (options.embedding and files.has_pooling)):
        try:
            return use(TextRuntime)
        except NoMemoryError as error:  # only libllama knows which models are encoders
            if error.files is not files:
                raise
    return use(EmbeddingRuntime)
