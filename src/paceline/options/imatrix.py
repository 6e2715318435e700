"""The options of measuring an importance matrix. Their names are llama-imatrix's flags."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import model_validator

from paceline.options import base
from paceline.options.base import CommaSeparated, Options, UserPath

option = partial(base.option, variable=False)


class ImatrixOptions(Options):
    file: UserPath | None = option(None, "The text to measure on.", "-f")
    output: UserPath = option(Path("imatrix.gguf"), "The file to write.", "-o --output-file")
    force: bool = base.force_option()
    output_format: Literal["gguf", "dat"] = option(
        "gguf", "Its format; dat is the older one, and the default for a .dat name."
    )
    output_frequency: int = option(
        10, "Until it is done, write OUTPUT.partial after every N chunks.", "-ofreq", ge=1
    )
    save_frequency: int = option(0, "Also keep OUTPUT.at_CHUNK after every N; 0 is never.", ge=0)
    chunk: int = option(0, "Skip this many chunks of the text.", "--from-chunk", ge=0)
    chunks: int = option(-1, "The most chunks to measure; -1 is all.", ge=-1)
    process_output: bool = option(False, "Measure the output matrix too.")
    nextn: bool = option(False, "Measure the model's MTP layer too.")
    ppl: bool = option(True, "Report the perplexity on the text.")
    parse_special: bool = option(False, "Read the texts of control tokens as those tokens.")
    in_file: Annotated[tuple[UserPath, ...], CommaSeparated] = option((), "Matrices to add in.")
    show_statistics: bool = option(False, "Describe each tensor; without a text, write nothing.")

    @property
    def chosen_format(self) -> str:
        is_implied = self.output.suffix == ".dat" and "output_format" not in self.model_fields_set
        return "dat" if is_implied else self.output_format

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if self.file is None and not self.in_file:
            raise ValueError("Give a text as file (-f), or matrices as in_file")
        if self.chunks == 0:
            raise ValueError("chunks should be at least 1, or -1")
        return self
