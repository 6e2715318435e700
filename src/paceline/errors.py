"""The errors that Paceline raises on purpose. Each message is a sentence that names the cause."""

from typing import Any


class PacelineError(Exception):
    """The base class of all of Paceline's errors."""


class OptionError(PacelineError, ValueError):
    """An option is unknown, out of range, or conflicts with another."""


class ModelError(PacelineError):
    """A model cannot be converted or loaded."""


class ModelNotFoundError(ModelError):
    """A model's name matches no file, folder or repository."""


class DownloadError(ModelError):
    """A model could not be downloaded."""


class DrafterError(ModelError):
    """A draft model or head is incompatible with the target model."""


class ResourceError(PacelineError):
    """There is not enough memory or disk space."""


class WorkerError(PacelineError):
    """An RPC worker cannot be used, or cannot be started."""


class CacheError(PacelineError):
    """A cached conversation cannot be saved or restored."""


class PromptError(PacelineError, ValueError):
    """A prompt or a conversation is not valid input for the model."""


class PromptTooLongError(PromptError):
    """A prompt leaves no room in the context for a reply."""

    def __init__(self, prompt_tokens: int, ctx_size: int, is_lower_bound: bool = False) -> None:
        super().__init__(prompt_tokens, ctx_size, is_lower_bound)
        self._at_least = "at least " if is_lower_bound else ""
        self.prompt_tokens = prompt_tokens
        self.ctx_size = ctx_size

    def __str__(self) -> str:
        return (
            f"The prompt has {self._at_least}{self.prompt_tokens} tokens, which leaves no room for "
            f"a reply in a context of {self.ctx_size}; shorten it or raise ctx_size."
        )


class GenerationError(PacelineError):
    """The model failed while it was computing a reply."""


class DeadEndError(GenerationError):
    """A request's options, such as its grammar and logit bias, rule out every next token."""


class ParseError(PacelineError, ValueError):
    """A reply's text is not JSON, or is not valid for the type that was given as its schema."""


class BatchError(PacelineError):
    """A batch, such as a `generate_many` call, did not get a reply to every prompt.

    `results` has the reply or the error of each prompt that was submitted, in order. A reply that
    was yielded already is None there.
    """

    def __init__(self, message: str, results: list[Any]) -> None:
        super().__init__(message, results)
        self.results = results

    def __str__(self) -> str:
        return str(self.args[0])


class ClosedError(PacelineError):
    """A model was used after it was closed, or in a process that was forked while it was busy."""
