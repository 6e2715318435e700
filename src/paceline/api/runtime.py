"""A loaded model and its engine, safe to use from any thread."""

import atexit
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from paceline.api.conversations import Conversations
from paceline.api.embedder import Embedder
from paceline.api.hidden_states import hidden_states
from paceline.api.infill import Infill
from paceline.api.info import ModelInfo
from paceline.api.intake import Intake
from paceline.api.loading import Loaded
from paceline.api.prompts import Conversation, Messages, Prompt
from paceline.chat import Chat
from paceline.chat.template import given_template
from paceline.drafting.protocol import Drafter
from paceline.engine.compute_thread import compute_thread
from paceline.engine.request import Listener, Request
from paceline.engine.results import Metrics
from paceline.errors import CacheError, ClosedError
from paceline.models.simulation import Simulation
from paceline.native.arrays import Rows, Tokens
from paceline.native.header import ModelFiles
from paceline.native.hidden import Tap
from paceline.native.params import thread_counts
from paceline.native.vocabulary import Vocabulary
from paceline.options import LoadOptions, RequestOptions
from paceline.sampling.sampler import Sampler

logger = logging.getLogger(__name__)


class Stepper(Protocol):
    """An engine. All but `metrics` and `running` belongs to the compute thread."""

    @property
    def requests(self) -> list[Request]: ...

    @property
    def running(self) -> list[Request]: ...

    @property
    def is_idle(self) -> bool: ...

    @property
    def metrics(self) -> Metrics: ...

    def add(self, request: Request) -> None: ...

    def cancel(self, request: Request) -> None: ...

    def step(self) -> None: ...


class Runtime(ABC):
    """A subclass for each kind of model says how that is loaded, and what answers requests."""

    _sampler: type[Sampler] = Sampler

    def __init__(
        self,
        files: ModelFiles,
        options: LoadOptions,
        defaults: RequestOptions,
        drafters: Sequence[Drafter],
    ) -> None:
        self._options = options
        self._readers = 0  # callers that need the vocabulary to stay alive
        self._reading = threading.Condition()
        self._is_closed = self._is_stepping = False
        self._resources = ExitStack()
        template = given_template(options)
        try:
            self._loaded = loaded = self._load(files, drafters)
            self._vocabulary = loaded.context.model.vocabulary
            self._intake = Intake(loaded, options, defaults, template, self._sampler)
            self._intake.check_defaults()
            self._engine = self._start_engine()
            self._embedder = Embedder(loaded, self._intake.prompts, self._open, self._resources)
        except Exception:
            # Unawaited, it could still be freeing as Python exits, which aborts the process.
            compute_thread.call(self._resources.close)
            raise
        except BaseException:
            # After Ctrl-C the warm-up may still be running, so this has to queue behind it.
            compute_thread.post(self._resources.close)
            raise
        self.parallel = loaded.context.sequences
        self.cancellations = 0
        atexit.register(self.close)
        logger.info("%s", self.info)

    @staticmethod
    @abstractmethod
    def simulator(files: ModelFiles, options: LoadOptions) -> Callable[[LoadOptions], Simulation]:
        """Makes a simulation of the load, for these options or another placement."""

    @abstractmethod
    def _load(self, files: ModelFiles, drafters: Sequence[Drafter]) -> Loaded:
        """Everything that has to be closed goes on `_resources`."""

    @abstractmethod
    def _start_engine(self) -> Stepper: ...

    def _request(
        self, prompt: Prompt | Messages, options: RequestOptions, listener: Listener, streams: bool
    ) -> Request:
        return self._intake.request(prompt, options, listener, streams=streams)

    def _rest(self) -> None:  # noqa: B027
        """Called on the compute thread when the last request has ended."""

    @property
    def embedder(self) -> Embedder:
        return self._embedder

    @property
    def serves_embeddings(self) -> bool:
        return self._options.embedding

    @property
    def conversations(self) -> Conversations:
        raise CacheError("This model remembers nothing between passes, so it has no conversations.")

    @contextmanager
    def _open(self) -> Iterator[None]:
        with self._reading:
            if self._is_closed:
                raise ClosedError("The model has been closed.")
            self._readers += 1
        try:
            yield
        finally:
            with self._reading:
                self._readers -= 1
                self._reading.notify_all()

    @property
    def info(self) -> ModelInfo:
        context, media = self._loaded.context, self._loaded.media
        model = context.model
        with self._open():
            return ModelInfo(
                path=model.files.paths[0],
                aliases=self._options.alias,
                tags=self._options.tags,
                architecture=model.files.architecture,
                parameters=model.parameters,
                weight_bytes=model.files.weight_bytes,
                width=model.width,
                training_ctx_size=model.training_context,
                vocabulary_size=model.vocabulary.size,
                ctx_size=self._loaded.ctx_size,
                parallel=context.sequences,
                threads=thread_counts(self._options)[0],
                device="gpu" if model.on_gpu else "cpu",
                kernels=model.kernels_name,
                drafters=tuple(drafter.name for drafter in self._loaded.drafters),
                rollback=self._loaded.rollback.name,
                inexact_reason=context.inexact_reason,
                modalities=("text", *(media.modalities if media else ())),
                adapters=model.adapters.loras,
                control_vectors=model.adapters.vectors,
            )

    @property
    def metrics(self) -> Metrics:
        return self._engine.metrics

    @property
    def running(self) -> list[Request]:
        return self._engine.running

    @property
    def chat(self) -> Chat:
        return self._intake.chat

    @contextmanager
    def vocabulary(self) -> Iterator[Vocabulary]:
        with self._open():
            yield self._vocabulary

    def check_length(self, text: str) -> None:
        with self._open():
            self._intake.prompts.check_length(text)

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        with self._open():
            tokens: list[int] = self._vocabulary.tokenize(text, add_special=add_special).tolist()
            return tokens

    def infill_tokens(self, infill: Infill, options: RequestOptions) -> Tokens:
        with self._open():
            return self._intake.prompts.of_raw(infill, options).ids

    def detokenize(self, token_ids: Iterable[int], special: bool) -> str:
        with self._open():
            tokens = self._vocabulary.check(token_ids).tolist()
            pieces = (self._vocabulary.piece(token, special=special) for token in tokens)
            return b"".join(pieces).decode(errors="replace")

    def hidden_states(self, prompt: Prompt, layers: Sequence[Tap]) -> Rows:
        with self._open():
            tokens = self._intake.prompts.tokens(prompt)
            return hidden_states(self._loaded.context, self._loaded.ctx_size, tokens, layers)

    def embedding_matrix(self) -> Rows:
        with self._open():
            return compute_thread.call(self._loaded.context.model.embedding_matrix)

    def options(self, keywords: Mapping[str, Any]) -> RequestOptions:
        with self._open():
            return self._intake.options(keywords)

    def render(self, messages: Conversation, options: RequestOptions) -> str:
        with self._open():
            return self.chat.turn(messages, options).text

    def count(self, messages: Conversation, options: RequestOptions) -> int:
        with self._open():
            return len(self._intake.prompts.of_turn(self.chat.turn(messages, options)).ids)

    def submit(
        self,
        prompt: Prompt | Messages,
        options: RequestOptions,
        listener: Listener,
        *,
        streams: bool = False,
    ) -> Request:
        """Raises at once if the prompt is bad. Otherwise the listener hears how it ends."""
        with self._open():
            request = self._request(prompt, options, listener, streams)
            compute_thread.post(lambda: self._add(request))
        return request

    def cancel(self, request: Request) -> None:
        if not request.is_finished:
            compute_thread.post(lambda: self._engine.cancel(request))

    def cancel_all(self) -> None:
        self.cancellations += 1
        self._embedder.cancel_all()
        compute_thread.post(self._cancel_all)

    def close(self) -> None:
        with self._reading:
            self._is_closed = True
            self.cancellations += 1
            self._reading.wait_for(lambda: not self._readers)
        compute_thread.call(self._free)

    def abandon(self) -> None:
        """Close without waiting, when the last user has gone."""
        self._is_closed = True
        compute_thread.post(self._free)

    # The rest runs on the compute thread.

    def _add(self, request: Request) -> None:
        self._engine.add(request)
        if not self._is_stepping:
            self._is_stepping = True
            compute_thread.post(self._step)

    def _step(self) -> None:
        """Steps queue up behind new requests, cancellations and other models' steps."""
        self._is_stepping = not self._engine.is_idle
        if self._is_stepping:
            try:
                self._engine.step()
            finally:
                compute_thread.post(self._step)
        else:
            self._rest()

    def _cancel_all(self) -> None:
        for request in self._engine.requests:
            self._engine.cancel(request)

    def _free(self) -> None:
        self._cancel_all()
        self._resources.close()
        atexit.unregister(self.close)
