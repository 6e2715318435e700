"""The options of fitting a load to the machine's memory."""

from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, field_validator

from paceline.options.base import CommaSeparated, Options, SwitchAsWord, option


class FitOptions(Options):
    fit: Annotated[Literal["on", "off"], SwitchAsWord] = option(
        "on", "Adjust what is unset to the memory, and refuse what cannot fit.", "-fit"
    )
    fit_target: Annotated[tuple[NonNegativeInt, ...], CommaSeparated] = option(
        (), "MiB to leave free on each GPU, or one number for all; 1024 if unset.", "-fitt"
    )
    fit_ctx: int = option(256, "The smallest that an unset context may become.", "-fitc", ge=0)

    @field_validator("fit_target", mode="before")
    @classmethod
    def _slashes_too_in_margins(cls, margins: Any) -> Any:
        listed = margins if isinstance(margins, list | tuple) else [margins]
        return [each.replace("/", ",") if isinstance(each, str) else each for each in listed]
