"""The base class of runtimes, through which the Python API, server and CLI use a loaded model."""

import atexit
import logging
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from paceline.chat import ChatRenderer
from paceline.chat.template import given_template
from paceline.engine.compute_thread import compute_thread
from paceline.engine.loop import EngineLoop, SteppingEngine
from paceline.engine.request import Listener, Request
from paceline.engine.results import Metrics
from paceline.errors import CacheError, ClosedError, ModelError
from paceline.inputs.infill import Infill
from paceline.inputs.processor import InputProcessor
from paceline.inputs.prompts import AnyPrompt, Messages, Prompt
from paceline.kv_cache.conversation import cache_scope
from paceline.loader.load import LoadedModel
from paceline.loader.simulation import Simulation
from paceline.native.arrays import FloatArray, Tokens
from paceline.native.header import ModelFiles
from paceline.native.hidden_states import HiddenLayer
from paceline.native.vocabulary import Vocabulary
from paceline.options import LoadOptions, RequestOptions
from paceline.runtime.cache_commands import CacheCommands
from paceline.runtime.embedding.embedder import Embedder
from paceline.runtime.info import ModelInfo, describe_model
from paceline.speculative.protocol import Drafter

logger = logging.getLogger(__name__)

FORKED_WHILE_BUSY = (
    "The process was forked while the model was at work, so the child cannot use it; load it in "
    "the child, or start that with multiprocessing's spawn."
)


class Runtime(ABC):
    """A loaded model with its input processor and engine. Any thread may use it.

    Requests are checked and tokenized on the caller's thread, and computed on the compute thread.
    There is a subclass for each kind of model, which says how to load it and which engine runs it.
    """

    def __init__(
        self,
        files: ModelFiles,
        options: LoadOptions,
        defaults: RequestOptions,
        drafters: Sequence[Drafter],
    ) -> None:
        self._options = options
        self._num_users = 0  # threads inside `_keep_open`
        self._users_changed = threading.Condition()
        self._is_closed = self._was_forked_busy = False
        self._submitted: weakref.WeakSet[Request] = weakref.WeakSet()
        self._resources = ExitStack()
        template = given_template(options)
        try:
            self._loaded = loaded = self._load(files, drafters)
            self._vocabulary = loaded.context.model.vocabulary
            self._inputs = self._create_input_processor(defaults, template)
            self._resources.callback(self._inputs.close)
            self._inputs.check_defaults()
            self._engine = self._create_engine()
            self._loop = EngineLoop(self._engine, self._on_idle)
            self._embedder = Embedder(
                loaded, self._inputs.prompts, self._keep_open, self._resources
            )
        except Exception:
            # Wait for this: freeing a model while Python exits would abort the process.
            compute_thread.call(self._resources.close)
            raise
        except BaseException:
            # After Ctrl-C the warm-up may still be running, so this has to queue behind it.
            compute_thread.post(self._resources.close)
            raise
        self.parallel = loaded.context.sequences
        self.cancellations = 0
        """The number of `cancel_all` and `close` calls, so requests being tokenized notice one."""
        atexit.register(self.close)
        _open_runtimes.add(self)
        logger.info("%s", self.info)

    # What a kind of model defines.

    @staticmethod
    @abstractmethod
    def simulator(files: ModelFiles, options: LoadOptions) -> Callable[[LoadOptions], Simulation]:
        """Return a function that simulates loading the model, to measure its memory.

        The function takes `options`, or a copy with another placement of the layers.
        """

    @abstractmethod
    def _load(self, files: ModelFiles, drafters: Sequence[Drafter]) -> LoadedModel:
        """Load the model, and add everything that must be closed to the exit stack `_resources`."""

    @abstractmethod
    def _create_engine(self) -> SteppingEngine: ...

    def _create_input_processor(
        self, defaults: RequestOptions, template: str | None
    ) -> InputProcessor:
        return InputProcessor(self._loaded, self._options, defaults, template)

    def _on_idle(self) -> None:  # noqa: B027
        """Do any background work. The compute thread calls this when the last request has ended."""

    @property
    def embedder(self) -> Embedder:
        return self._embedder

    @property
    def serves_embeddings(self) -> bool:
        return self._options.embedding

    @property
    def conversations(self) -> CacheCommands:
        raise CacheError("This model has no KV cache, so it has no conversations.")

    def hidden_states(self, prompt: Prompt, layers: Sequence[HiddenLayer]) -> FloatArray:
        """Compute the hidden states of `prompt` at `layers`, with a row for each token."""
        raise ModelError("An embedding or diffusion model gives no hidden states.")

    # The model and its state.

    @property
    def info(self) -> ModelInfo:
        with self._keep_open():
            return describe_model(self._loaded, self._options)

    @property
    def source(self) -> str:
        """The name that the model was loaded by."""
        return self._options.source

    @property
    def metrics(self) -> Metrics:
        return self._engine.metrics

    @property
    def running(self) -> list[Request]:
        return self._engine.running

    @property
    def failure_reason(self) -> str | None:
        """Why forward passes now fail, if the model's file has changed or become unreadable."""
        model = self._loaded.context.model
        try:
            with self._keep_open():
                if model.is_mapped:
                    model.open_files.check()
        except ModelError as error:
            return str(error)
        except ClosedError:
            pass
        return None

    def embedding_matrix(self) -> FloatArray:
        with self._keep_open():
            return compute_thread.call(self._loaded.context.model.embedding_matrix)

    # Text and tokens, without generating.

    @property
    def chat(self) -> ChatRenderer:
        return self._inputs.chat

    @contextmanager
    def vocabulary(self) -> Iterator[Vocabulary]:
        """Yield the vocabulary, and keep the model open until the block ends."""
        with self._keep_open():
            yield self._vocabulary

    def check_length(self, text: str) -> None:
        """Refuse a text that is far too long for the context, without tokenizing all of it."""
        with self._keep_open():
            self._inputs.prompts.check_length(text)

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        with self._keep_open():
            tokens: list[int] = self._vocabulary.tokenize(text, add_special=add_special).tolist()
            return tokens

    def infill_tokens(self, infill: Infill, options: RequestOptions) -> Tokens:
        with self._keep_open():
            return self._inputs.prompts.encode(infill, options, scope="").ids

    def detokenize(self, token_ids: Iterable[int], special: bool) -> str:
        with self._keep_open():
            tokens = self._vocabulary.check(token_ids).tolist()
            pieces = (self._vocabulary.piece(token, special=special) for token in tokens)
            return b"".join(pieces).decode(errors="replace")

    def render(self, messages: Messages, options: RequestOptions, tenant: str = "") -> str:
        """Apply the chat template to a conversation, and return the prompt's text."""
        with self._keep_open():
            scope = cache_scope(tenant, options.cache_salt)
            return self._inputs.render(messages, options, scope).text

    def count_tokens(self, messages: Messages, options: RequestOptions, tenant: str = "") -> int:
        """Count the tokens of a conversation's prompt, with its images and audio."""
        with self._keep_open():
            scope = cache_scope(tenant, options.cache_salt)
            chat = self._inputs.render(messages, options, scope)
            return len(self._inputs.prompts.encode_chat(chat, scope).ids)

    # Requests.

    def options(self, keywords: Mapping[str, Any]) -> RequestOptions:
        """Parse a request's options, fill in the defaults, and check them against the model."""
        with self._keep_open():
            return self._inputs.options(keywords)

    def submit(
        self,
        prompt: AnyPrompt,
        options: RequestOptions,
        listener: Listener,
        *,
        streams: bool = False,
        tenant: str = "",
    ) -> Request:
        """Check and tokenize a prompt, and queue its request. `tenant` identifies an API key.

        A bad prompt raises here. After that, the listener gets the reply or the error.
        """
        with self._keep_open():
            request = self._inputs.request(
                prompt, options, listener, streams=streams, tenant=tenant
            )
            self._submitted.add(request)
            self._loop.add(request)
        return request

    def cancel(self, request: Request) -> None:
        if not request.is_finished and not self._was_forked_busy:
            self._loop.cancel(request)

    def pause(self, request: Request) -> None:
        """Stop scheduling a request until `resume`, while its client catches up with the stream."""
        self._loop.set_paused(request, True)

    def resume(self, request: Request) -> None:
        self._loop.set_paused(request, False)

    def cancel_all(self) -> None:
        self.cancellations += 1
        if not self._was_forked_busy:
            self._embedder.cancel_all()
            compute_thread.post(self._cancel_requests)

    # Closing.

    def close(self) -> None:
        """Cancel all requests and free the model, once no other thread is using it."""
        if self._was_forked_busy:
            return
        with self._users_changed:
            self._is_closed = True
            self.cancellations += 1
            self._users_changed.wait_for(lambda: not self._num_users)
        compute_thread.call(self._free)

    def abandon(self) -> None:
        """Close the model without waiting, for a finalizer that runs once nothing refers to it."""
        self._is_closed = True
        if not self._was_forked_busy:
            compute_thread.post(self._free)

    @contextmanager
    def _keep_open(self) -> Iterator[None]:
        """Keep the model open until the block ends, or raise `ClosedError` if it is closed."""
        with self._users_changed:
            if self._is_closed:
                raise ClosedError(
                    FORKED_WHILE_BUSY if self._was_forked_busy else "The model has been closed."
                )
            self._num_users += 1
        try:
            yield
        finally:
            with self._users_changed:
                self._num_users -= 1
                self._users_changed.notify_all()

    def _cancel_requests(self) -> None:
        for request in self._engine.requests:
            self._engine.cancel(request)

    def _free(self) -> None:
        self._cancel_requests()
        self._resources.close()
        atexit.unregister(self.close)

    def _after_fork(self) -> None:
        """In a forked child, mark a busy runtime as closed, since no thread can finish its work."""
        is_embedding = self._embedder.batcher and self._embedder.batcher.jobs
        is_generating = not all(request.has_ended for request in self._submitted)
        if self._num_users or is_embedding or is_generating:
            self._is_closed = self._was_forked_busy = True
        self._users_changed = threading.Condition()
        self._loop.is_stepping = False


_open_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _after_fork() -> None:
    for runtime in _open_runtimes:
        runtime._after_fork()


os.register_at_fork(after_in_child=_after_fork)
