"""The load options that say where a model comes from, and what it is called."""

from typing import Annotated, Self

from pydantic import model_validator

from paceline.options.base import CommaSeparated, Name, Names, Options, PlainPath, option


class SourceOptions(Options):
    model: Name | None = option(
        None, "A GGUF file, a Hugging Face folder, or owner/repo[:QUANT].", "-m"
    )
    hf_repo: str | None = option(None, "The model, as owner/repo[:QUANT].", "-hf -hfr")
    hf_file: str | None = option(None, "The file to take from that repository.", "-hff")
    hf_token: str | None = option(
        None, "A Hugging Face token; HF_TOKEN if unset.", "-hft", variable=False, repr=False
    )
    model_url: str | None = option(None, "The model, as the URL of a GGUF file.", "-mu")
    offline: bool = option(False, "Use only what has been downloaded.")
    shard: Annotated[tuple[PlainPath, ...], CommaSeparated] = option(
        (), "Parts of a split model that lie elsewhere.", "--ple"
    )
    alias: Names = option((), "Names for the model.", "-a")
    tags: Names = option((), "Labels for the model.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(name is not None for name in (self.model, self.hf_repo, self.model_url)) != 1:
            raise ValueError("Name the model in exactly one of model, hf_repo and model_url")
        return self

    @property
    def source(self) -> str:
        return self.model or self.hf_repo or self.model_url or ""
