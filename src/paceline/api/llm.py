"""`LLM`, the blocking Python API."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal, Self, Unpack, overload

from paceline.api.base import BaseLLM
from paceline.api.batch import Progress, PromptBatch, ToPrompt, open_batch, unchanged
from paceline.api.scoring import log_likelihood, scoring_options
from paceline.api.streams import Stream
from paceline.engine.request import Event
from paceline.engine.results import Reply
from paceline.inputs.prompts import (
    ChatPrompt,
    Messages,
    Prompt,
    ScoredPrompt,
    TextOrTokens,
)
from paceline.native.arrays import FloatArray
from paceline.native.hidden_states import HiddenLayer
from paceline.options import LoadOptions, RequestOptions
from paceline.options.base import document_options
from paceline.options.keywords import RequestKeywords
from paceline.options.python_types import Parsed
from paceline.runtime.cache_commands import SlotFile
from paceline.runtime.embedding.embedder import Inputs
from paceline.runtime.embedding.pooling import Ranked
from paceline.runtime.submission import Submission


@document_options(LoadOptions, RequestOptions)
class LLM(BaseLLM):
    """A loaded language model, which generates, chats, embeds and reranks.

    Any number of threads may call it, and their requests are batched together. Request options
    that are given here, such as `temperature`, become the defaults of its requests.
    """

    @document_options(RequestOptions)
    def generate(self, prompt: Prompt, **options: Unpack[RequestKeywords[Parsed]]) -> Reply[Parsed]:
        """Generate a continuation of a prompt, such as a text or a list of token ids."""
        with self._submit(prompt, options, streams=False) as stream:
            return stream.result()

    @document_options(RequestOptions)
    def stream(self, prompt: Prompt, **options: Unpack[RequestKeywords[Parsed]]) -> Stream[Parsed]:
        """Generate a continuation of a prompt as a stream of chunks. The request starts at once."""
        return self._submit(prompt, options, streams=True)

    @document_options(RequestOptions)
    def chat(self, messages: Messages, **options: Unpack[RequestKeywords[Parsed]]) -> Reply[Parsed]:
        """Generate the assistant's reply to a list of messages, or to a string from the user."""
        with self._submit(ChatPrompt(messages), options, streams=False) as stream:
            return stream.result()

    @document_options(RequestOptions)
    def stream_chat(
        self, messages: Messages, **options: Unpack[RequestKeywords[Parsed]]
    ) -> Stream[Parsed]:
        """Generate a reply to messages as a stream of chunks. The request starts at once."""
        return self._submit(ChatPrompt(messages), options, streams=True)

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        return_errors: Literal[False] = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> list[Reply[Parsed]]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        return_errors: bool,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> list[Reply[Parsed] | Exception]: ...

    @document_options(RequestOptions)
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        return_errors: bool = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords],
    ) -> list[Any]:
        """Generate a continuation of each prompt, batched, and return the replies in order.

        The iterable is consumed only as slots become free. A prompt that fails does not stop the
        others. With `return_errors`, its error takes the place of its reply; otherwise a
        `BatchError` that holds all the results is raised at the end. A `KeyboardInterrupt` gets
        the same `results` attribute, with None for the prompts that it cut short.
        """
        return self._run_batch(prompts, return_errors, progress, options)

    @overload
    def chat_many(
        self,
        conversations: Iterable[Messages],
        *,
        return_errors: Literal[False] = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> list[Reply[Parsed]]: ...

    @overload
    def chat_many(
        self,
        conversations: Iterable[Messages],
        *,
        return_errors: bool,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> list[Reply[Parsed] | Exception]: ...

    @document_options(RequestOptions)
    def chat_many(
        self,
        conversations: Iterable[Messages],
        *,
        return_errors: bool = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords],
    ) -> list[Any]:
        """Generate a reply to each conversation, in order. Other arguments: see `generate_many`."""
        return self._run_batch(conversations, return_errors, progress, options, ChatPrompt)

    @overload
    def generate_as_completed(
        self,
        prompts: Iterable[Prompt],
        *,
        return_errors: Literal[False] = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> Iterator[tuple[int, Reply[Parsed]]]: ...

    @overload
    def generate_as_completed(
        self,
        prompts: Iterable[Prompt],
        *,
        return_errors: bool,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> Iterator[tuple[int, Reply[Parsed] | Exception]]: ...

    @document_options(RequestOptions)
    def generate_as_completed(
        self,
        prompts: Iterable[Prompt],
        *,
        return_errors: bool = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords],
    ) -> Iterator[tuple[int, Any]]:
        """Generate continuations, batched, and yield each index and reply as it finishes.

        The arguments are those of `generate_many`. Replies are not kept once they are yielded, and
        closing the iterator cancels the rest.
        """
        return self._yield_batch(prompts, return_errors, progress, options)

    @overload
    def chat_as_completed(
        self,
        conversations: Iterable[Messages],
        *,
        return_errors: Literal[False] = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> Iterator[tuple[int, Reply[Parsed]]]: ...

    @overload
    def chat_as_completed(
        self,
        conversations: Iterable[Messages],
        *,
        return_errors: bool,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> Iterator[tuple[int, Reply[Parsed] | Exception]]: ...

    @document_options(RequestOptions)
    def chat_as_completed(
        self,
        conversations: Iterable[Messages],
        *,
        return_errors: bool = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords],
    ) -> Iterator[tuple[int, Any]]:
        """Generate a reply to each conversation, and yield each index and reply as it finishes."""
        return self._yield_batch(conversations, return_errors, progress, options, ChatPrompt)

    @document_options(RequestOptions)
    def score(
        self,
        prompt: TextOrTokens,
        continuations: Iterable[TextOrTokens],
        **options: Unpack[RequestKeywords],
    ) -> list[float]:
        """Compute the log-likelihood of each continuation, given the prompt that they share."""
        scored = partial(ScoredPrompt, prompt)
        results = self._run_batch(continuations, True, False, scoring_options(options), scored)
        return [log_likelihood(result) for result in results]

    def embed(
        self,
        inputs: Inputs,
        *,
        embd_normalize: int | None = None,
        dimensions: int | None = None,
        truncate: bool | int = False,
    ) -> FloatArray:
        """Embed a list of inputs as a matrix with a row for each, or a single input as a vector.

        `dimensions` keeps only that many values of each embedding. `truncate` shortens an input
        that is too long: to the model's limit if it is True, or else to that number of tokens.
        """
        return self._runtime.embedder.embed(inputs, embd_normalize, dimensions, truncate).result()

    def embed_tokens(self, inputs: Inputs, *, truncate: bool | int = False) -> list[FloatArray]:
        """Embed every token: return, for each input, a matrix with a row for each of its tokens.

        The model must be loaded with `pooling="none"`.
        """
        return self._runtime.embedder.embed_tokens(inputs, truncate).result()

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate: bool | int = False,
    ) -> list[Ranked]:
        """Rank documents by their relevance to a query, the most relevant first."""
        return self._runtime.embedder.rerank(query, documents, top_n, truncate).result()

    def hidden_states(self, prompt: Prompt, layers: Sequence[HiddenLayer]) -> FloatArray:
        """Compute the hidden states that enter the given layers, with a row for each token.

        A row concatenates the layers in the order given. The layer "mtp" is the input of an MTP
        head, and "mtp-outputs" is only the last row of that.
        """
        return self._runtime.hidden_states(prompt, layers)

    def embedding_matrix(self) -> FloatArray:
        """Copy the model's token embedding matrix as floats, with a row for each token id."""
        return self._runtime.embedding_matrix()

    def save_conversation(self, cache_key: str, *, cache_salt: str | None = None) -> int:
        """Write the conversation with `cache_key` to `prompt_cache_dir`. Return its token count."""
        return self._runtime.conversations.save(cache_key, scope=self._cache_scope(cache_salt))

    def discard_conversation(self, cache_key: str, *, cache_salt: str | None = None) -> bool:
        """Remove `cache_key`'s conversation from memory and disk. Return whether it existed."""
        return self._runtime.conversations.discard(cache_key, scope=self._cache_scope(cache_salt))

    def save_slot(
        self, slot: int, path: str | os.PathLike[str], *, cache_salt: str | None = None
    ) -> SlotFile:
        """Write a slot's tokens and KV cache to `path`. A reply's slot is its `stats.slot`."""
        return self._runtime.conversations.save_slot(
            slot, path, scope=self._cache_scope(cache_salt)
        )

    def restore_slot(
        self, slot: int, path: str | os.PathLike[str], *, cache_salt: str | None = None
    ) -> SlotFile:
        """Load a file written by `save_slot` into `slot`. If that fails, the slot is unchanged."""
        return self._runtime.conversations.restore_slot(
            slot, path, scope=self._cache_scope(cache_salt)
        )

    def erase_slot(self, slot: int, *, cache_salt: str | None = None) -> int:
        """Remove a slot's conversation from the cache, and return its length in tokens."""
        return self._runtime.conversations.erase_slot(slot, scope=self._cache_scope(cache_salt))

    def close(self) -> None:
        """Cancel all requests, and free the model."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(
        self, prompt: Prompt | ChatPrompt, keywords: RequestKeywords, *, streams: bool
    ) -> Stream:
        events: SimpleQueue[Event] = SimpleQueue()
        submission = Submission(self._runtime, events.put, streams=streams)
        stream = Stream(self, submission, events)
        submission.submit(prompt, self._runtime.options(keywords))
        return stream

    def _run_batch(
        self,
        items: Iterable[Any],
        return_errors: bool,
        progress: Progress,
        keywords: RequestKeywords,
        to_prompt: ToPrompt = unchanged,
    ) -> list[Any]:
        with self._open_batch(items, progress, keywords, to_prompt) as (batch, finished):
            for _ in finished:
                pass
            return batch.results(return_errors)

    def _yield_batch(
        self,
        items: Iterable[Any],
        return_errors: bool,
        progress: Progress,
        keywords: RequestKeywords,
        to_prompt: ToPrompt = unchanged,
    ) -> Iterator[tuple[int, Any]]:
        with self._open_batch(items, progress, keywords, to_prompt) as (batch, finished):
            for index in finished:
                if (result := batch.take(index, return_errors)) is not None:
                    yield index, result
            batch.results(return_errors)  # raises for the prompts that failed or were never read

    @contextmanager
    def _open_batch(
        self,
        items: Iterable[Any],
        progress: Progress,
        keywords: RequestKeywords,
        to_prompt: ToPrompt,
    ) -> Iterator[tuple[PromptBatch, Iterator[int]]]:
        """Yield a batch, and the iterator that runs it and gives each finished prompt's index."""
        queue: SimpleQueue[int] = SimpleQueue()
        options = self._runtime.options(keywords)
        with open_batch(self._runtime, items, options, queue.put, progress) as batch:
            yield batch, _feed(batch, items, to_prompt, queue)


def _feed(
    batch: PromptBatch,
    items: Iterable[Any],
    to_prompt: ToPrompt,
    finished: SimpleQueue[int],
) -> Iterator[int]:
    """Submit items as the batch has room, and yield each one's index when it has finished."""
    with batch.catch_source_errors():
        for item in items:
            submit = batch.add(to_prompt(item))
            submit()
            while batch.is_full or not finished.empty():
                yield batch.mark_finished(finished.get())
    while batch.in_flight:
        yield batch.mark_finished(finished.get())
