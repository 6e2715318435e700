"""`paceline run`: answer a prompt, or chat."""

import json
import logging
import select
import sys
from collections.abc import Sequence
from typing import Any, TextIO

import click

from paceline import LLM, Audio, Image, Reply, TokenLogprob
from paceline.cli import EXIT_INTERRUPTED
from paceline.cli.chat.transcript import Transcript, user_message
from paceline.cli.command import Command
from paceline.cli.console import STDIN, has_pipe, read_input
from paceline.cli.flags import FlagSet
from paceline.cli.loading import add_load_flags, read_load_flags
from paceline.cli.replies import await_reply, is_constrained
from paceline.errors import PromptError
from paceline.media.items import MediaItem
from paceline.options import RequestOptions

logger = logging.getLogger(__name__)

# How long to wait on a silent pipe before a warning. A judgement: most programs write sooner.
_PIPE_WARNING_SECONDS = 2
_request_flags = FlagSet(RequestOptions)


@add_load_flags
@_request_flags
@click.command(
    cls=Command,
    examples="""
        paceline run HuggingFaceTB/SmolLM2-360M-Instruct
        paceline run model.gguf "Why is the sky blue?" -md small.gguf --temp 0
        paceline run vision-model/ --image photo.jpg "What is this?"
        git diff | paceline run model.gguf "Write a commit message for this."
    """,
    common="max_tokens stop temperature top_p seed json_schema reasoning ctx_size threads "
    "spec_type spec_draft_model gpu_layers",
)
@click.argument("arguments", nargs=-1, metavar="MODEL [PROMPT]")
@click.option("-p", "--prompt", help="Use this prompt, and ignore standard input.")
@click.option(
    "-f",
    "--file",
    "files",
    multiple=True,
    metavar="FILE",
    help="Read the prompt from files. - is standard input.",
)
@click.option("-sys", "--system-prompt", help="Begin with this system message.")
@click.option("--image", multiple=True, metavar="FILE", help="Put this image before the prompt.")
@click.option("--audio", multiple=True, metavar="FILE", help="Put this audio before the prompt.")
@click.option("--raw", is_flag=True, help="Continue the prompt, without a chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print the finished reply as a JSON object.")
@click.option(
    "--history/--no-history",
    default=True,
    envvar="PACELINE_HISTORY",
    help="Keep what you type in a chat, for later chats to recall. --no-history turns that off.",
)
def run(
    arguments: tuple[str, ...],
    prompt: str | None,
    files: tuple[str, ...],
    system_prompt: str | None,
    image: tuple[str, ...],
    audio: tuple[str, ...],
    raw: bool,
    as_json: bool,
    history: bool,
    **values: Any,
) -> None:
    """Answer a prompt, or chat if there is none.

    The reply goes to stdout, and speed and acceptance to stderr. Text from a pipe or a file comes
    first, and PROMPT after it. In a chat, /help lists the commands.
    """
    keywords, words = read_load_flags(arguments, values)
    if raw and system_prompt is not None:
        raise click.UsageError("--system-prompt needs the chat template, which --raw skips.")
    words_given = " ".join(filter(None, [prompt, *words]))
    text = _read_prompt(words_given, files, raw=raw, reads_pipe=prompt is None)
    if text is None and (raw or as_json):
        raise click.UsageError("--raw and --json need a prompt.")
    media: list[MediaItem] = [*map(Image, image), *map(Audio, audio)]
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]

    defaults = _request_flags.read(values)
    with LLM(**keywords, **defaults) as llm:
        if text is None:
            from paceline.cli.chat.repl import Repl  # only a chat needs prompt_toolkit

            Repl(llm, defaults, system_prompt or "", media, keeps_history=history).run()
            return
        if raw:
            stream = llm.stream([*media, text] if media else text)
        else:
            transcript = Transcript(system_prompt, [user_message(text, media)])
            stream = llm.stream_chat(transcript.prompt())
        is_markdown = not raw and not is_constrained(defaults)
        reply = await_reply(stream, is_shown=not as_json, is_markdown=is_markdown)
        if as_json:
            click.echo(json.dumps(_reply_as_json(reply)))
    if reply.finish_reason == "cancelled":
        sys.exit(EXIT_INTERRUPTED)


def _read_prompt(words: str, files: Sequence[str], *, raw: bool, reads_pipe: bool) -> str | None:
    """Return the prompt: the text of `files` or of piped input, followed by `words`.

    Returns None if no prompt was given and standard input is a terminal, which starts a chat.
    """
    if not files and not words and sys.stdin is not None and sys.stdin.isatty():
        return None
    if not files and reads_pipe and has_pipe():
        if words and _is_silent(sys.stdin):
            logger.warning("Waiting for standard input; give the prompt with -p to ignore it.")
        files = [STDIN]
    texts = [read_input(name, keep_line_ends=raw) for name in files]
    # Editors add a final newline, which is dropped, except where a raw prompt ends with it.
    ending = texts.pop() if raw and texts and not words else words
    parts = [*(text.rstrip("\r\n") for text in texts), ending]
    if not any(part.strip() for part in parts):
        raise PromptError("The prompt is empty.")
    return "\n\n".join(filter(None, parts))


def _is_silent(stream: TextIO) -> bool:
    """Whether `stream` has no input after a short wait, as when ssh or a build keeps stdin open."""
    try:
        return not select.select([stream], [], [], _PIPE_WARNING_SECONDS)[0]
    except (OSError, ValueError):  # the stream has no file descriptor
        return False


def _reply_as_json(reply: Reply) -> dict[str, Any]:
    logprobs = (
        {} if reply.logprobs is None else {"logprobs": list(map(_logprob_as_json, reply.logprobs))}
    )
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


def _logprob_as_json(entry: TokenLogprob) -> dict[str, Any]:
    top = (
        {"top_logprobs": list(map(_logprob_as_json, entry.top_logprobs))}
        if entry.top_logprobs
        else {}
    )
    return {"id": entry.id, "token": entry.token, "logprob": entry.logprob, **top}
