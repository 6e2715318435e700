"""The options of one request. Their names are llama-server's HTTP fields."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Annotated, Any

from pydantic import AfterValidator, StrictInt, StrictStr, field_validator

from paceline.options.base import CommaSeparated, Options, option
from paceline.options.speculation import MAX_DRAFT_TOKENS, canonical_drafters


class RequestOptions(Options):
    max_tokens: int = option(
        -1,
        "The most tokens to generate; -1 is no limit, and 0 only reads the prompt.",
        "-n --predict --n-predict max_completion_tokens",
        variable="N_PREDICT",
        ge=-1,
    )
    temperature: float = option(0.8, "How freely to sample; 0 is greedy.", "--temp", ge=0)
    top_k: int = option(40, "Keep the likeliest N tokens; 0 keeps all.", ge=-1)
    top_p: float = option(0.95, "Keep the likeliest tokens up to this probability.", ge=0, le=1)
    min_p: float = option(
        0.05, "Keep tokens at least this likely, relative to the likeliest.", ge=0, le=1
    )
    repeat_penalty: float = option(1.0, "Divides the logits of recent tokens; 1 is off.", gt=0)
    presence_penalty: float = option(0.0, "Subtracted from the logits of recent tokens.")
    frequency_penalty: float = option(0.0, "Subtracted once for each recent occurrence.")
    repeat_last_n: int = option(
        64,
        "How many tokens of prompt and reply count as recent; -1 is all.",
        variable=False,
        ge=-1,
    )
    seed: int = option(
        -1,
        "The same seed gives the same reply; -1 draws one.",
        "-s",
        variable=False,
        ge=-1,
        lt=2**64,
    )
    logit_bias: tuple[tuple[StrictInt | StrictStr, Any], ...] = option(
        (),
        "Added to the logit of a token id, or of each token of a text; false bans it.",
        "-l",
        variable=False,
    )
    stop: tuple[str, ...] = option(
        (), "End the reply before this text.", "-r --reverse-prompt", variable=False
    )
    ignore_eos: bool = option(False, "Never choose a token that ends the reply.", variable=False)
    logprobs: bool = option(False, "Report each token's log-probability.", variable=False)
    top_logprobs: int = option(
        0, "Report this many of the likeliest alternatives too.", "--n-probs", variable=False, ge=0
    )
    cache_prompt: bool = option(True, "Reuse what is left in memory of an earlier prompt.")
    chat_template_kwargs: Mapping[str, Any] = option(
        {}, "Variables for the chat template, as a JSON object."
    )

    spec_type: Annotated[tuple[str, ...], CommaSeparated, AfterValidator(canonical_drafters)] = (
        option(("auto",), "Which of the loaded drafters to use, or none.")
    )
    spec_n_max: int | None = option(
        None, "Replaces spec_draft_n_max; 0 is no speculation.", ge=0, le=MAX_DRAFT_TOKENS
    )
    spec_n_min: int | None = option(None, "Replaces spec_draft_n_min.", ge=0, le=MAX_DRAFT_TOKENS)
    spec_p_min: float | None = option(None, "Replaces spec_draft_p_min.", ge=0, le=1)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("stop")
    @classmethod
    def _drop_empty(cls, stop: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(filter(None, stop))

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _map_or_pairs(cls, biases: Any) -> Any:
        if not isinstance(biases, Mapping):
            return biases

        def is_id(key: Any) -> bool:
            """JSON has only strings for keys, so clients send token ids that way."""
            return key.isdecimal() if isinstance(key, str) else isinstance(key, Integral)

        return [(int(key) if is_id(key) else key, bias) for key, bias in biases.items()]

    @field_validator("logit_bias")
    @classmethod
    def _numbers_or_bans(
        cls, biases: tuple[tuple[int | str, Any], ...]
    ) -> tuple[tuple[int | str, float], ...]:
        def number(bias: Any) -> float:
            if bias is False:
                return -math.inf
            if bias is True or not isinstance(bias, Real) or not float(bias) < 1e30:
                raise ValueError("a bias should be a finite number, or false")
            return float(bias) if float(bias) > -1e30 else -math.inf

        return tuple((key, number(bias)) for key, bias in biases)
