"""Choosing the runtime for a model."""

from collections.abc import Sequence

from paceline.api.diffusion_runtime import DiffusionRuntime
from paceline.api.embedding_runtime import EmbeddingRuntime
from paceline.api.loading import find_target
from paceline.api.runtime import Runtime
from paceline.api.text_runtime import TextRuntime
from paceline.diffusion.families import FAMILIES
from paceline.drafting.protocol import Drafter
from paceline.models.fit import NoMemoryError
from paceline.options import LoadOptions, RequestOptions


def open_runtime(
    options: LoadOptions, defaults: RequestOptions, drafters: Sequence[Drafter] = ()
) -> Runtime:
    files = find_target(options)
    if files.architecture in FAMILIES:
        return DiffusionRuntime(files, options, defaults, drafters)
    if not (options.rerank or (options.embedding and files.has_pooling)):
        try:
            return TextRuntime(files, options, defaults, drafters)
        except NoMemoryError as error:  # only libllama knows which models are encoders
            if error.files is not files:
                raise
    return EmbeddingRuntime(files, options, defaults, drafters)
