"""The options that say where a model comes from, and what it is called."""

from typing import Annotated, Self

from pydantic import model_validator

from paceline.options.base import CommaSeparated, Name, Names, Options, PlainPath, option

SOURCE_OPTIONS = frozenset({"model", "hf_repo", "model_url"})
"""The options that each name a model."""


class HubOptions(Options):
    """The options of every command that may download a model."""

    topic = "Downloads"

    hf_token: str | None = option(
        None,
        "Log in to Hugging Face with this token. If unset, HF_TOKEN is used.",
        "-hft",
        env=False,
        repr=False,
    )
    offline: bool = option(
        False, "Download nothing, and use only the files that are already cached."
    )


class SourceOptions(HubOptions):
    topic = "Model"

    model: Name | None = option(
        None,
        "The model: a GGUF file, a Hugging Face folder, owner/repo[:QUANT], or a name that "
        "`paceline models` lists.",
        "-m",
    )
    hf_repo: str | None = option(
        None,
        "Load the model from this Hugging Face repository, given as owner/repo[:QUANT].",
        "-hf -hfr",
    )
    hf_file: str | None = option(
        None, "Take this file from the repository, instead of choosing one by its QUANT.", "-hff"
    )
    model_url: str | None = option(None, "Download the model from this URL of a GGUF file.", "-mu")
    shard: Annotated[tuple[PlainPath, ...], CommaSeparated] = option(
        (), "Load these shards of a split model, which are not in the model's folder.", "--ple"
    )
    alias: Names = option((), "Report the model under these names.", "-a")
    tags: Names = option((), "Report these labels with the model.")

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if sum(name is not None for name in (self.model, self.hf_repo, self.model_url)) != 1:
            raise ValueError("Name the model in exactly one of model, hf_repo and model_url")
        return self

    @property
    def source(self) -> str:
        """The model to load, from whichever of `model`, `hf_repo` and `model_url` was given."""
        return self.model or self.hf_repo or self.model_url or ""
