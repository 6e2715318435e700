"""The options of fitting a load to the machine's memory."""

from typing import Annotated, Literal

from pydantic import NonNegativeInt

from paceline.options.base import CommaSeparated, Options, SlashSeparated, SwitchAsWord, option


class FitOptions(Options):
    fit: Annotated[Literal["on", "off"], SwitchAsWord] = option(
        "on", "Adjust what is unset to the memory, and refuse what cannot fit.", "-fit"
    )
    fit_target: Annotated[tuple[NonNegativeInt, ...], CommaSeparated, SlashSeparated] = option(
        (), "MiB to leave free on each GPU, or one number for all; 1024 if unset.", "-fitt"
    )
    fit_ctx: int = option(256, "The smallest that an unset context may become.", "-fitc", ge=0)
