"""Every error that Paceline raises on purpose. A message is one sentence that names the cause."""

from typing import Any


class PacelineError(Exception):
    """The base of all of Paceline's errors."""


class OptionError(PacelineError, ValueError):
    """An option is unknown, out of range, or at odds with another."""


class ModelError(PacelineError):
    """A model cannot be converted or loaded."""


class ModelNotFoundError(ModelError):
    """No file, folder or repository answers to a model's name."""


class DownloadError(ModelError):
    """A model could not be fetched."""


class DrafterError(ModelError):
    """A drafter does not fit the model that it should draft for."""


class ResourceError(PacelineError):
    """Memory or disk space is too short."""


class WorkerError(PacelineError):
    """An RPC worker cannot be used, or cannot be started."""


class CacheError(PacelineError):
    """A conversation cannot be saved or restored."""


class PromptError(PacelineError, ValueError):
    """A prompt or a conversation cannot be given to the model."""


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
    """A request's own options leave no token to choose."""


class BatchError(PacelineError):
    """A batch is incomplete. `results` has the reply or error of each prompt read, in order."""

    def __init__(self, message: str, results: list[Any]) -> None:
        super().__init__(message, results)
        self.results = results

    def __str__(self) -> str:
        return str(self.args[0])


class ClosedError(PacelineError):
    """The model has been closed."""
