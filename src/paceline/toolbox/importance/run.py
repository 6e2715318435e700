"""From a model and a text, or from earlier matrices, to a file."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.api.loading import find_target
from paceline.engine.compute_thread import compute_thread
from paceline.errors import OptionError, PromptError
from paceline.models.progress import shows_bars, step_progress
from paceline.models.storage import explain_os_errors
from paceline.models.unquantized import resolve_unquantized
from paceline.native.arrays import Tokens
from paceline.native.header import ModelFiles
from paceline.native.vocabulary import Vocabulary
from paceline.options import LoadOptions
from paceline.options.base import unknown_option
from paceline.options.imatrix import ImatrixOptions
from paceline.toolbox.importance.formats import read_matrix, write_dat, write_gguf
from paceline.toolbox.importance.matrix import DEFAULT_CHUNK_SIZE, Matrix
from paceline.toolbox.importance.meter import open_meter
from paceline.toolbox.importance.statistics import TensorStatistics, describe
from paceline.toolbox.output import atomic_output, check_output
from paceline.toolbox.text import decode_text

logger = logging.getLogger(__name__)

_WRITERS = {"gguf": write_gguf, "dat": write_dat}
_SHORTEST_CHUNK = 8


@dataclass(frozen=True)
class ImatrixResult:
    path: Path | None
    """None if earlier matrices were only described."""
    tensors: int
    chunks: int
    """Those of `in_file` included."""
    perplexity: float | None
    perplexity_error: float | None
    """Its standard error."""
    statistics: list[TensorStatistics]
    """Empty without `show_statistics`."""


def imatrix(
    model: str | os.PathLike[str] | None = None,
    file: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    progress: bool | None = None,
    **keywords: Any,
) -> ImatrixResult:
    """Measure an importance matrix on the text in `file`, and write it to `output`.

    Args:
        model: Any model's name; without a tag, its floats. Merging matrices needs none.
        progress: Whether to draw bars on stderr; by default only on a terminal.
        keywords: Those of `ImatrixOptions` and `LoadOptions`. `ctx_size` is a chunk's length.
    """
    options, load = _parse({"model": model, "file": file, "output": output} | keywords)
    chunk_size = (load and load.ctx_size) or DEFAULT_CHUNK_SIZE
    earlier = [read_matrix(path, chunk_size) for path in options.in_file]
    matrix = Matrix(chunk_size if load else earlier[0].chunk_size)
    for each in earlier:
        matrix.merge(each)

    perplexity = error = None
    writes = load is not None or not options.show_statistics
    if load and options.file:
        losses = _measure(matrix, options.file, options, load, shows_bars(progress))
        if losses.size:
            perplexity = float(np.exp(losses.mean()))
            error = perplexity * float(losses.std(ddof=1)) / math.sqrt(losses.size)
    elif writes:
        _save(matrix, options.output, options, [])
    if partly := sum(not entry.counts.all() for entry in matrix.entries.values()):
        logger.warning("%d tensors have experts that no token chose; use more varied text.", partly)
    return ImatrixResult(
        options.output if writes else None,
        len(matrix.entries),
        matrix.chunks,
        perplexity,
        error,
        describe(matrix) if options.show_statistics else [],
    )


def _parse(keywords: Mapping[str, Any]) -> tuple[ImatrixOptions, LoadOptions | None]:
    """There are load options if there is a text to measure."""
    own = {key: value for key, value in keywords.items() if key in ImatrixOptions.keywords()}
    rest = {key: value for key, value in keywords.items() if key not in own}
    if unknown := [key for key in rest if key not in LoadOptions.keywords()]:
        raise unknown_option(unknown[0], ImatrixOptions, LoadOptions)
    if (options := ImatrixOptions.parse(own)).file is None:
        if rest.get("model"):
            raise OptionError("Give the model a text as file (-f); merging matrices needs neither.")
        return options, None
    load = LoadOptions.parse(rest)
    if load.draft_source:
        raise OptionError(
            "imatrix takes no spec_draft_model; to measure a head in a file of its own, use "
            "llama.cpp's llama-imatrix."
        )
    if load.ctx_size is not None and load.ctx_size < _SHORTEST_CHUNK:
        raise OptionError(f"ctx_size is the length of a chunk, at least {_SHORTEST_CHUNK} tokens.")
    return options, load


def _measure(
    matrix: Matrix, file: Path, options: ImatrixOptions, load: LoadOptions, shown: bool
) -> NDArray[np.float64]:
    """Save the matrix as it grows, and return the losses that make up the perplexity."""
    with explain_os_errors("read the text"):
        text = decode_text(file.read_bytes(), str(file))
    files = _find_model(load, shown)
    inputs = [file, *files.paths, *(Path(each.path).expanduser() for each in load.lora_files)]
    unfinished = Path(f"{options.output}.partial")
    with explain_os_errors(f"write {options.output}"):
        for path in (options.output, unfinished):
            check_output(path, [*inputs, *options.in_file])
    matrix.datasets.append(os.fsencode(file.name).decode(errors="replace"))
    losses = []
    with open_meter(files, load, options, matrix) as meter:
        chunks = _cut(text, meter.model.vocabulary, matrix.chunk_size, options)
        with step_progress("Measuring chunks", len(chunks), shown=shown) as report:
            for done, chunk in enumerate(chunks, 1):
                losses.append(compute_thread.call(partial(meter.measure, chunk)))
                matrix.chunks += 1
                if matrix.chunks % options.output_frequency == 0:
                    _save(matrix, unfinished, options, inputs)
                if options.save_frequency and matrix.chunks % options.save_frequency == 0:
                    _save(matrix, Path(f"{options.output}.at_{matrix.chunks}"), options, inputs)
                report(done)
    _save(matrix, options.output, options, inputs)
    unfinished.unlink(missing_ok=True)
    return np.concatenate(losses)


def _find_model(load: LoadOptions, shown: bool) -> ModelFiles:
    if not load.shard:
        hub = load.model_dump(include={"hf_file", "hf_token", "offline"})
        path = resolve_unquantized(load.source, **hub, progress=shown)
        load = load.model_copy(update={"model": str(path)})
    return find_target(load)


def _cut(text: str, vocabulary: Vocabulary, size: int, options: ImatrixOptions) -> Tokens:
    """[chunks, size]. Each starts as a text does, and a shorter rest is dropped."""
    tokens = vocabulary.tokenize(text, add_special=True, parse_special=options.parse_special)
    if len(tokens) < (needed := (options.chunk + 1) * size):
        raise PromptError(
            f"{options.file} has {len(tokens)} tokens, but its first chunk would end at {needed}; "
            "give more text, or lower ctx_size or chunk."
        )
    chunks = tokens[: len(tokens) // size * size].reshape(-1, size)[options.chunk :]
    if vocabulary.adds_bos and vocabulary.bos is not None:
        chunks[:, 0] = vocabulary.bos
    return chunks[: options.chunks] if options.chunks > 0 else chunks


def _save(matrix: Matrix, out: Path, options: ImatrixOptions, inputs: list[Path]) -> None:
    with atomic_output(out, [*inputs, *options.in_file]) as draft:
        _WRITERS[options.chosen_format](matrix, draft)
