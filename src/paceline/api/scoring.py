"""The request options of `score`, and the log-likelihood that it sums from a reply."""

import math
from typing import cast

from paceline.engine.results import Reply
from paceline.errors import PacelineError
from paceline.options import RequestOptions
from paceline.options.keywords import RequestKeywords


def scoring_options(keywords: RequestKeywords) -> RequestKeywords:
    """Override request options so that only prompt logprobs are computed, without KV shifting."""
    fixed = {"max_tokens": 0, "prompt_logprobs": True, "top_logprobs": 0, "n_cache_reuse": 0}
    own = {
        key: value
        for key, value in keywords.items()
        if RequestOptions.keywords().get(key) not in fixed
    }
    return cast(RequestKeywords, own | fixed)


def log_likelihood(result: Reply | Exception) -> float:
    """Sum the logprobs of a scored continuation, or raise the error of its request."""
    if isinstance(result, Exception):
        raise result
    if result.finish_reason == "cancelled":
        raise PacelineError("The model's requests were cancelled before all scores were known.")
    return math.fsum(token.logprob for token in result.prompt_logprobs or ())
