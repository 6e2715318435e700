"""`paceline run`: answer a prompt, or chat."""

import contextlib
import json
import logging
import select
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import click

from paceline import LLM, Audio, Image, Message, Reply, Stream, TokenLogprob
from paceline.cli.display import show
from paceline.cli.flags import Command, FlagSet
from paceline.cli.inputs import STDIN, has_pipe, read_input
from paceline.cli.loading import loads_model, read_load_flags
from paceline.cli.statuses import INTERRUPTED
from paceline.errors import PromptError
from paceline.options import RequestOptions

logger = logging.getLogger(__name__)

_PATIENCE = 2  # seconds
_ATTACHING: dict[str, type[Image | Audio]] = {"/image": Image, "/audio": Audio}
_request_flags = FlagSet(RequestOptions)


@loads_model
@_request_flags
@click.command(cls=Command)
@click.argument("arguments", nargs=-1, metavar="MODEL [PROMPT]")
@click.option("-p", "--prompt", help="The prompt; standard input is then left alone.")
@click.option(
    "-f",
    "--file",
    "files",
    multiple=True,
    help="Read the prompt from files, in order; - is standard input.",
)
@click.option("-sys", "--system-prompt", "--system", help="A system message to begin with.")
@click.option("--image", multiple=True, metavar="FILE", help="An image to put before the prompt.")
@click.option("--audio", multiple=True, metavar="FILE", help="Audio to put before it.")
@click.option("--raw", is_flag=True, help="Continue the prompt, without the chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print one object when the reply is done.")
def run(
    arguments: tuple[str, ...],
    prompt: str | None,
    files: tuple[str, ...],
    system_prompt: str | None,
    image: tuple[str, ...],
    audio: tuple[str, ...],
    raw: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Answer a prompt, or chat if there is none.

    The reply goes to stdout, and speed and acceptance to stderr. Text from a pipe or a file comes
    first, and PROMPT after it. In a chat, Ctrl-C ends the reply and Ctrl-D the chat.

    \b
      paceline run HuggingFaceTB/SmolLM2-360M-Instruct
      paceline run model.gguf "Why is the sky blue?" -md small.gguf --temp 0
      paceline run vision-model/ --image photo.jpg "What is this?"
      git diff | paceline run model.gguf "Write a commit message for this."
    """
    keywords, words = read_load_flags(arguments, values)
    if raw and system_prompt is not None:
        raise click.UsageError("--system-prompt needs the chat template, which --raw skips.")
    words_given = " ".join(filter(None, [prompt, *words]))
    text = _read_prompt(words_given, files, raw=raw, reads_pipe=prompt is None)
    if text is None and (raw or as_json):
        raise click.UsageError("--raw and --json need a prompt.")
    media: list[Image | Audio] = [*map(Image, image), *map(Audio, audio)]
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]

    messages: list[Message] = (
        [{"role": "system", "content": system_prompt}] if system_prompt else []
    )
    with LLM(**keywords, **_request_flags.read(values)) as llm:
        if text is None:
            _chat(llm, messages, media)
            return
        turn = _user(text, media)
        stream = llm.stream(turn["content"]) if raw else llm.stream_chat([*messages, turn])
        reply = _follow(stream, is_shown=not as_json)
        if as_json:
            click.echo(json.dumps(_as_json(reply)))
    if reply.finish_reason == "cancelled":
        sys.exit(INTERRUPTED)


def _user(text: str, media: Sequence[Image | Audio]) -> Message:
    return {"role": "user", "content": [*media, text] if media else text}


def _read_prompt(words: str, files: Sequence[str], *, raw: bool, reads_pipe: bool) -> str | None:
    """The files or the pipe, and then the words. None if there is a terminal to chat on."""
    if not files and not words and sys.stdin is not None and sys.stdin.isatty():
        return None
    if not files and reads_pipe and has_pipe():
        if words and _is_silent(sys.stdin):
            logger.warning("Waiting for standard input; give the prompt with -p to ignore it.")
        files = [STDIN]
    texts = [read_input(name, keep_line_ends=raw) for name in files]
    # A file's last newline is the editor's, but raw text is continued just as it ends.
    ending = texts.pop() if raw and texts and not words else words
    parts = [*(text.rstrip("\r\n") for text in texts), ending]
    if not any(part.strip() for part in parts):
        raise PromptError("The prompt is empty.")
    return "\n\n".join(filter(None, parts))


def _is_silent(stream: TextIO) -> bool:
    """ssh and build systems leave an input open on which nothing will ever come."""
    try:
        return not select.select([stream], [], [], _PATIENCE)[0]
    except (OSError, ValueError):  # it is no file
        return False


def _chat(llm: LLM, messages: list[Message], media: list[Image | Audio]) -> None:
    """`media` go with the next message."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and history)
    logger.info("Ctrl-C ends a reply, /clear forgets the conversation, and Ctrl-D or /exit leaves.")
    for kind in llm.info.modalities[1:]:
        logger.info("/%s FILE adds one to the next message.", kind)
    opening = len(messages)
    while (line := _read_turn()) not in (None, "/exit"):
        command, _, path = line.partition(" ")
        if line == "/clear":
            del messages[opening:], media[:]
        elif command in _ATTACHING:
            try:
                media.append(_ATTACHING[command](path.strip(" '\"")))
            except PromptError as error:
                click.echo(f"Error: {error}", err=True)
        elif line:
            turn, media = _user(line, media), []
            try:
                reply = _follow(llm.stream_chat([*messages, turn]), is_shown=True)
            except PromptError as error:
                click.echo(f"Error: {error} (/clear starts afresh.)", err=True)
            else:
                messages += [turn, reply.message]


def _read_turn() -> str | None:
    """None at the end of input. Ctrl-C drops the line being typed."""
    try:
        return input("> ").strip()
    except KeyboardInterrupt:
        click.echo()
        return ""
    except EOFError:
        click.echo()
        return None


def _follow(stream: Stream, *, is_shown: bool) -> Reply:
    with stream, _cancel_on_interrupt(stream):
        if is_shown:
            show(stream)
        stream.result()
    reply = stream.result()
    if is_shown and not reply.text.endswith("\n"):
        click.echo()
    if reply.stats.stop_reason == "context":
        logger.warning("The reply stopped because the context is full.")
    logger.info("[%s]", reply.stats)
    return reply


@contextlib.contextmanager
def _cancel_on_interrupt(stream: Stream) -> Iterator[None]:
    """Without an exception, so that the reply keeps exactly the text that was shown."""
    previous = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _as_json(reply: Reply) -> dict[str, Any]:
    logprobs = {} if reply.logprobs is None else {"logprobs": list(map(_logprob, reply.logprobs))}
    return {
        "text": reply.text,
        **({"reasoning": reply.reasoning} if reply.reasoning else {}),
        "tokens": reply.token_ids,
        **logprobs,
        "finish_reason": reply.finish_reason,
        "seed": reply.seed,
        "exact": reply.stats.exact,
        "inexact_reason": reply.stats.inexact_reason,
        "timings": reply.stats.timings,
    }


def _logprob(entry: TokenLogprob) -> dict[str, Any]:
    top = {"top_logprobs": list(map(_logprob, entry.top_logprobs))} if entry.top_logprobs else {}
    return {"id": entry.id, "token": entry.token, "logprob": entry.logprob, **top}
