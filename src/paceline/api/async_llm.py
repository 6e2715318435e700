"""`AsyncLLM`, the Python API for asyncio."""

import asyncio
import os
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Iterable,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

from paceline.api.base import BaseLLM
from paceline.api.batch import Progress, PromptBatch, ToPrompt, open_batch, unchanged
from paceline.api.scoring import log_likelihood, scoring_options
from paceline.api.streams import AsyncStream
from paceline.concurrency import on_event_loop, run_cancellable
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
from paceline.options.keywords import LLMKeywords, RequestKeywords
from paceline.options.python_types import Parsed
from paceline.runtime.cache_commands import SlotFile
from paceline.runtime.embedding.embedder import Inputs
from paceline.runtime.embedding.pooling import Ranked
from paceline.runtime.submission import Submission
from paceline.speculative.protocol import Drafter


@document_options(LoadOptions, RequestOptions)
class AsyncLLM(BaseLLM):
    """A loaded language model with the methods of `LLM`, for asyncio.

    Concurrent requests are batched together, and cancelling a task ends its request. Prompts are
    rendered and tokenized, and grammars compiled, off the event loop.
    """

    @classmethod
    @document_options(LoadOptions, RequestOptions)
    async def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        drafters: Iterable[Drafter] | None = None,
        **options: Unpack[LLMKeywords],
    ) -> Self:
        """Load a model as the constructor does, without blocking the event loop."""
        return await asyncio.to_thread(lambda: cls(model, drafters=drafters, **options))

    @document_options(RequestOptions)
    async def generate(
        self, prompt: Prompt, **options: Unpack[RequestKeywords[Parsed]]
    ) -> Reply[Parsed]:
        """Generate a continuation of a prompt, such as a text or a list of token ids."""
        return await self._generate(prompt, options)

    @document_options(RequestOptions)
    def stream(
        self, prompt: Prompt, **options: Unpack[RequestKeywords[Parsed]]
    ) -> AsyncStream[Parsed]:
        """Generate a continuation of a prompt as a stream of chunks.

        The error for a bad prompt is raised when the stream is read.
        """
        return self._start_stream(_copy_if_list(prompt), options)

    @document_options(RequestOptions)
    async def chat(
        self, messages: Messages, **options: Unpack[RequestKeywords[Parsed]]
    ) -> Reply[Parsed]:
        """Generate the assistant's reply to a list of messages, or to a string from the user."""
        return await self._generate(ChatPrompt(messages), options)

    @document_options(RequestOptions)
    def stream_chat(
        self, messages: Messages, **options: Unpack[RequestKeywords[Parsed]]
    ) -> AsyncStream[Parsed]:
        """Generate a reply to messages as a stream of chunks.

        The error for bad messages is raised when the stream is read.
        """
        return self._start_stream(ChatPrompt(_copy_if_list(messages)), options)

    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        return_errors: Literal[False] = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> list[Reply[Parsed]]: ...

    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        return_errors: bool,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> list[Reply[Parsed] | Exception]: ...

    @document_options(RequestOptions)
    async def generate_many(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        return_errors: bool = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords],
    ) -> list[Any]:
        """Generate a continuation of each prompt, batched, and return the replies in order.

        The prompts may come from an asynchronous iterable. Errors are handled as in
        `LLM.generate_many`.
        """
        return await self._run_batch(prompts, return_errors, progress, options)

    @overload
    async def chat_many(
        self,
        conversations: Iterable[Messages] | AsyncIterable[Messages],
        *,
        return_errors: Literal[False] = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> list[Reply[Parsed]]: ...

    @overload
    async def chat_many(
        self,
        conversations: Iterable[Messages] | AsyncIterable[Messages],
        *,
        return_errors: bool,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> list[Reply[Parsed] | Exception]: ...

    @document_options(RequestOptions)
    async def chat_many(
        self,
        conversations: Iterable[Messages] | AsyncIterable[Messages],
        *,
        return_errors: bool = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords],
    ) -> list[Any]:
        """Generate a reply to each conversation, in order. Other arguments: see `generate_many`."""
        return await self._run_batch(conversations, return_errors, progress, options, ChatPrompt)

    @overload
    def generate_as_completed(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        return_errors: Literal[False] = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> AsyncIterator[tuple[int, Reply[Parsed]]]: ...

    @overload
    def generate_as_completed(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        return_errors: bool,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> AsyncIterator[tuple[int, Reply[Parsed] | Exception]]: ...

    @document_options(RequestOptions)
    def generate_as_completed(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        return_errors: bool = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords],
    ) -> AsyncIterator[tuple[int, Any]]:
        """Generate continuations, batched, and yield each index and reply as it finishes.

        The arguments are those of `generate_many`. Replies are not kept once they are yielded, and
        closing the iterator cancels the rest.
        """
        return self._yield_batch(prompts, return_errors, progress, options)

    @overload
    def chat_as_completed(
        self,
        conversations: Iterable[Messages] | AsyncIterable[Messages],
        *,
        return_errors: Literal[False] = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> AsyncIterator[tuple[int, Reply[Parsed]]]: ...

    @overload
    def chat_as_completed(
        self,
        conversations: Iterable[Messages] | AsyncIterable[Messages],
        *,
        return_errors: bool,
        progress: Progress = False,
        **options: Unpack[RequestKeywords[Parsed]],
    ) -> AsyncIterator[tuple[int, Reply[Parsed] | Exception]]: ...

    @document_options(RequestOptions)
    def chat_as_completed(
        self,
        conversations: Iterable[Messages] | AsyncIterable[Messages],
        *,
        return_errors: bool = False,
        progress: Progress = False,
        **options: Unpack[RequestKeywords],
    ) -> AsyncIterator[tuple[int, Any]]:
        """Generate a reply to each conversation, and yield each index and reply as it finishes."""
        return self._yield_batch(conversations, return_errors, progress, options, ChatPrompt)

    @document_options(RequestOptions)
    async def score(
        self,
        prompt: TextOrTokens,
        continuations: Iterable[TextOrTokens],
        **options: Unpack[RequestKeywords],
    ) -> list[float]:
        """Compute the log-likelihood of each continuation, given the prompt that they share."""
        scored = partial(ScoredPrompt, prompt)
        results = await self._run_batch(
            continuations, True, False, scoring_options(options), scored
        )
        return [log_likelihood(result) for result in results]

    async def embed(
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
        pending = await asyncio.to_thread(
            self._runtime.embedder.embed, inputs, embd_normalize, dimensions, truncate
        )
        return await pending.outcome()

    async def embed_tokens(
        self, inputs: Inputs, *, truncate: bool | int = False
    ) -> list[FloatArray]:
        """Embed every token: return, for each input, a matrix with a row for each of its tokens.

        The model must be loaded with `pooling="none"`.
        """
        pending = await asyncio.to_thread(self._runtime.embedder.embed_tokens, inputs, truncate)
        return await pending.outcome()

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate: bool | int = False,
    ) -> list[Ranked]:
        """Rank documents by their relevance to a query, the most relevant first."""
        pending = await asyncio.to_thread(
            self._runtime.embedder.rerank, query, documents, top_n, truncate
        )
        return await pending.outcome()

    async def hidden_states(self, prompt: Prompt, layers: Sequence[HiddenLayer]) -> FloatArray:
        """Compute the hidden states that enter the given layers, with a row for each token.

        A row concatenates the layers in the order given. The layer "mtp" is the input of an MTP
        head, and "mtp-outputs" is only the last row of that.
        """
        return await asyncio.to_thread(self._runtime.hidden_states, prompt, layers)

    async def embedding_matrix(self) -> FloatArray:
        """Copy the model's token embedding matrix as floats, with a row for each token id."""
        return await asyncio.to_thread(self._runtime.embedding_matrix)

    async def save_conversation(self, cache_key: str, *, cache_salt: str | None = None) -> int:
        """Write the conversation with `cache_key` to `prompt_cache_dir`. Return its token count."""
        return await asyncio.to_thread(
            self._runtime.conversations.save, cache_key, scope=self._cache_scope(cache_salt)
        )

    async def discard_conversation(self, cache_key: str, *, cache_salt: str | None = None) -> bool:
        """Remove `cache_key`'s conversation from memory and disk. Return whether it existed."""
        return await asyncio.to_thread(
            self._runtime.conversations.discard, cache_key, scope=self._cache_scope(cache_salt)
        )

    async def save_slot(
        self, slot: int, path: str | os.PathLike[str], *, cache_salt: str | None = None
    ) -> SlotFile:
        """Write a slot's tokens and KV cache to `path`. A reply's slot is its `stats.slot`."""
        return await asyncio.to_thread(
            self._runtime.conversations.save_slot, slot, path, scope=self._cache_scope(cache_salt)
        )

    async def restore_slot(
        self, slot: int, path: str | os.PathLike[str], *, cache_salt: str | None = None
    ) -> SlotFile:
        """Load a file written by `save_slot` into `slot`. If that fails, the slot is unchanged."""
        return await asyncio.to_thread(
            self._runtime.conversations.restore_slot,
            slot,
            path,
            scope=self._cache_scope(cache_salt),
        )

    async def erase_slot(self, slot: int, *, cache_salt: str | None = None) -> int:
        """Remove a slot's conversation from the cache, and return its length in tokens."""
        return await asyncio.to_thread(
            self._runtime.conversations.erase_slot, slot, scope=self._cache_scope(cache_salt)
        )

    async def close(self) -> None:
        """Cancel all requests, and free the model."""
        await asyncio.to_thread(self._runtime.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _generate(self, prompt: Prompt | ChatPrompt, keywords: RequestKeywords) -> Reply:
        events: asyncio.Queue[Event] = asyncio.Queue()
        submission = Submission(self._runtime, on_event_loop(events.put_nowait))
        async with AsyncStream(self, submission, events) as stream:
            await run_cancellable(
                lambda: submission.submit(prompt, self._runtime.options(keywords))
            )
            return await stream.result()

    def _start_stream(self, prompt: Prompt | ChatPrompt, keywords: RequestKeywords) -> AsyncStream:
        events: asyncio.Queue[Event] = asyncio.Queue()
        options = self._runtime.options(keywords)
        submission = Submission(self._runtime, on_event_loop(events.put_nowait), streams=True)
        loop = asyncio.get_running_loop()
        loop.run_in_executor(None, submission.submit_or_report, prompt, options)
        return AsyncStream(self, submission, events)

    async def _run_batch(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        return_errors: bool,
        progress: Progress,
        keywords: RequestKeywords,
        to_prompt: ToPrompt = unchanged,
    ) -> list[Any]:
        async with self._open_batch(items, progress, keywords, to_prompt) as (batch, finished):
            async for _ in finished:
                pass
            return batch.results(return_errors)

    async def _yield_batch(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        return_errors: bool,
        progress: Progress,
        keywords: RequestKeywords,
        to_prompt: ToPrompt = unchanged,
    ) -> AsyncIterator[tuple[int, Any]]:
        async with self._open_batch(items, progress, keywords, to_prompt) as (batch, finished):
            async for index in finished:
                if (result := batch.take(index, return_errors)) is not None:
                    yield index, result
            batch.results(return_errors)  # raises for the prompts that failed or were never read

    @asynccontextmanager
    async def _open_batch(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        progress: Progress,
        keywords: RequestKeywords,
        to_prompt: ToPrompt,
    ) -> AsyncIterator[tuple[PromptBatch, AsyncIterator[int]]]:
        """Yield a batch, and the iterator that runs it and gives each finished prompt's index."""
        queue: asyncio.Queue[int | None] = asyncio.Queue()
        options = await asyncio.to_thread(self._runtime.options, keywords)
        notify = on_event_loop(queue.put_nowait)
        with open_batch(self._runtime, items, options, notify, progress) as batch:
            async with aclosing(_feed(batch, items, to_prompt, queue)) as finished:
                yield batch, finished


async def _feed(
    batch: PromptBatch,
    items: Iterable[Any] | AsyncIterable[Any],
    to_prompt: ToPrompt,
    finished: asyncio.Queue[int | None],
) -> AsyncGenerator[int, None]:
    """Submit items as the batch has room, and yield each one's index when it has finished.

    A task of its own reads the items, since their source may be waiting for a reply.
    """
    has_room = asyncio.Event()

    async def submit_all() -> None:
        with batch.catch_source_errors():
            async for item in _iterate(items):
                await run_cancellable(batch.add(to_prompt(item)))
                while batch.is_full:
                    has_room.clear()
                    await has_room.wait()

    submitting = asyncio.create_task(submit_all())
    submitting.add_done_callback(lambda _: finished.put_nowait(None))
    try:
        while batch.in_flight or not submitting.done():
            if (index := await finished.get()) is not None:
                has_room.set()
                yield batch.mark_finished(index)
        submitting.result()
    finally:
        submitting.cancel()


def _copy_if_list(prompt: Any) -> Any:
    """Copy `prompt` if it is a list, as the caller may change it while another thread reads it."""
    return list(prompt) if isinstance(prompt, list) else prompt


async def _iterate(items: Iterable[Any] | AsyncIterable[Any]) -> AsyncIterator[Any]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
