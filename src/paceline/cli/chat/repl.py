"""The chat's loop, and its commands."""

import contextlib
import difflib
import inspect
import logging
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from prompt_toolkit.completion import Completer, PathCompleter, WordCompleter

from paceline import LLM, Audio, Image, Message
from paceline.cli.chat.editor import COMMAND, MessageEditor
from paceline.cli.chat.transcript import Transcript, user_message
from paceline.cli.flags import parse_value
from paceline.cli.replies import await_reply, is_constrained
from paceline.errors import OptionError, PacelineError, PromptError
from paceline.media.items import MediaItem
from paceline.options import LoadOptions, RequestOptions
from paceline.options.base import flag_of, home_expanded, unknown_option

logger = logging.getLogger(__name__)

# When a prompt exceeds the first fraction of the context, old turns are dropped so that a reply has
# room. It is cut to the second, since the rest is prefilled again each time. Both are judgement.
_FULL_FRACTION = 0.75
_TRIMMED_FRACTION = 0.5
_ALIASES = {"/exit": "/bye", "/quit": "/bye", "/?": "/help"}
_KEYS_HELP = """
Enter sends. For a new line, press Alt-Enter or end the line with a backslash.
Up and Ctrl-R recall earlier messages. Tab completes, and Ctrl-C stops a reply.
To send a message that looks like a command, begin it with a space."""


class Repl:
    """A chat on the terminal. `media` are attached to its first message.

    A command is a method whose docstring is its line in `/help`.
    """

    def __init__(
        self,
        llm: LLM,
        defaults: dict[str, Any],
        system_prompt: str,
        media: list[MediaItem],
        *,
        keeps_history: bool,
    ) -> None:
        self._llm = llm
        self._defaults = defaults
        self._settings: dict[str, Any] = {}
        self._transcript = Transcript(system_prompt)
        self._media = media
        self._unanswered: Message | None = None
        self._file: Path | None = None  # that this conversation was saved to or loaded from
        self._has_ended = False
        self._commands: dict[str, tuple[str, Callable[..., None]]] = {
            "/set": ("[NAME [VALUE]]", self._set),
            "/system": ("[TEXT]", self._system),
            "/retry": ("", self._retry),
            "/image": ("FILE", self._image),
            "/audio": ("FILE", self._audio),
            "/save": ("FILE", self._save),
            "/load": ("FILE", self._load),
            "/clear": ("", self._clear),
            "/help": ("", self._help),
            "/bye": ("", self._bye),
        }
        completers: dict[str, Completer | None] = {
            name: PathCompleter(expanduser=True) if usage == "FILE" else None
            for name, (usage, _) in self._commands.items()
        }
        completers["/set"] = WordCompleter(sorted(RequestOptions.model_fields))
        self._editor = MessageEditor(completers, keeps_history=keeps_history)

    def run(self) -> None:
        logger.info("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D or /bye leaves.")
        while not self._has_ended and (text := self._editor.read()) is not None:
            try:
                if command := COMMAND.fullmatch(text.rstrip()):
                    self._run_command(command[1], command[2] or "")
                elif text.strip():
                    self._send(text)
            except PacelineError as error:
                _say(f"Error: {error}")
            except (KeyboardInterrupt, click.Abort):
                _say("")

    def _run_command(self, name: str, argument: str) -> None:
        if (name := _ALIASES.get(name, name)) not in self._commands:
            close = difflib.get_close_matches(name, self._commands, n=1)
            advice = f"did you mean {close[0]}?" if close else "/help lists the commands."
            raise OptionError(f"Unknown command {name}; {advice}")
        usage, command = self._commands[name]
        if bool(argument) != bool(usage) and not usage.startswith("["):
            raise OptionError(f"Write {name} {usage or 'alone'}.")
        command(*([argument] if usage else []))

    def _send(self, text: str) -> None:
        # One line loses its margins, but the first line of pasted code keeps its indentation.
        text = text.strip("\n").rstrip() if "\n" in text.strip() else text.strip()
        self._unanswered, self._media = user_message(text, self._media), []
        self._answer([*self._transcript.messages, self._unanswered])

    def _answer(self, messages: list[Message], **options: Any) -> None:
        """Print a reply to `messages`. They and it become the conversation, unless it fails."""
        options = self._settings | options
        is_markdown = not is_constrained(self._defaults) and not is_constrained(options)
        with self._editor.reading_ahead():
            asked = self._fit_in_context(replace(self._transcript, messages=messages))
            stream = self._llm.stream_chat(asked.prompt(), **options)
            self._report_dropped_turns(asked)
            reply = await_reply(stream, is_markdown=is_markdown)
        if reply.text or reply.finish_reason != "cancelled":
            self._transcript = replace(asked, messages=[*messages, reply.message])
            self._unanswered = None

    def _fit_in_context(self, transcript: Transcript) -> Transcript:
        def count_tokens(messages: list[Message]) -> int:
            return self._llm.count_tokens(messages, **self._settings)

        ctx_size = self._llm.info.ctx_size
        if count_tokens(transcript.prompt()) <= _FULL_FRACTION * ctx_size:
            return transcript
        start = transcript.first_that_fits(count_tokens, int(_TRIMMED_FRACTION * ctx_size))
        return replace(transcript, start=start)

    def _report_dropped_turns(self, asked: Transcript) -> None:
        if count := sum(self._transcript.start <= i < asked.start for i in asked.turn_starts()):
            turns = "turn" if count == 1 else f"{count} turns"
            logger.warning("The context is full, so the model no longer sees the oldest %s.", turns)

    def _attach(self, item: MediaItem) -> None:
        if item.kind not in self._llm.info.modalities:
            raise PromptError(f"This model takes no {item.kind}; it needs a projector (--mmproj).")
        self._llm.count_tokens([user_message("", [item])])  # raises if it cannot be decoded
        self._media.append(item)
        _say(f"The {item.kind} goes with your next message.")

    # The commands.

    def _set(self, argument: str) -> None:
        """Set or reset a request option, such as temperature."""
        if words := argument.removeprefix("parameter ").split(maxsplit=1):  # as in Ollama
            keyword = words[0].lstrip("-").replace("-", "_")
            if not (name := RequestOptions.keywords().get(keyword)):
                if keyword in LoadOptions.keywords():
                    raise OptionError(
                        f"{keyword} is fixed at load; restart with {flag_of(keyword)}."
                    )
                raise unknown_option(keyword, RequestOptions)
            settings = {key: value for key, value in self._settings.items() if key != name}
            if len(words) > 1:
                settings[name] = parse_value(name, words[1])
            self._llm.apply_template("Hi", **settings)  # raises for an invalid value
            self._settings = settings
        values = RequestOptions.parse(self._defaults).given() | self._settings
        listed = ", ".join(f"{name} {value}" for name, value in values.items())
        _say(listed or "All options have their defaults.")

    def _system(self, text: str) -> None:
        """Set the system prompt, or show it. "" removes it."""
        if text:
            self._transcript = replace(self._transcript, system="" if text == '""' else text)
        system = self._transcript.system
        _say(f"System prompt: {system}" if system else "There is no system prompt.")

    def _retry(self) -> None:
        """Get another reply to the last message."""
        messages = self._transcript.messages
        if self._unanswered:
            self._answer([*messages, self._unanswered])
        elif starts := self._transcript.turn_starts():
            self._answer(messages[: starts[-1] + 1], seed=-1)  # The same seed would repeat it.
        else:
            raise PromptError("There is no message to retry.")

    def _image(self, name: str) -> None:
        """Attach an image to the next message."""
        self._attach(Image(_parse_path(name)))

    def _audio(self, name: str) -> None:
        """Attach audio to the next message."""
        self._attach(Audio(_parse_path(name)))

    def _save(self, name: str) -> None:
        """Save the whole conversation as JSON."""
        path = _parse_path(name)
        try:
            target = path.resolve()
            if target.exists() and not target.is_file():
                raise PromptError(f"Cannot write {path}: it is not a regular file.")
            if target.exists() and target != self._file:
                click.confirm(f"Replace {path}?", abort=True, err=True)
            self._transcript.save(target)
        except OSError as error:
            raise PromptError(f"Cannot write {path}: {error.strerror}.") from None
        self._file = target
        _say(f"Saved {len(self._transcript.messages)} messages to {path}.")

    def _load(self, name: str) -> None:
        """Continue a saved conversation, in place of this one."""
        loaded = Transcript.load(path := _parse_path(name))
        if loaded.messages:
            self._llm.apply_template(loaded.prompt())  # raises for an invalid message
        self._transcript, self._file, self._unanswered = loaded, path.resolve(), None
        _say(f"Loaded {len(loaded.messages)} messages from {path}.")

    def _clear(self) -> None:
        """Start again, with the same system prompt and options."""
        self._transcript = Transcript(self._transcript.system)
        self._media, self._file, self._unanswered = [], None, None
        _say("This is a new conversation.")

    def _help(self) -> None:
        """Show this list."""
        for name, (usage, command) in self._commands.items():
            _say(f"{f'{name} {usage}':21}{inspect.getdoc(command)}")
        _say(_KEYS_HELP)

    def _bye(self) -> None:
        """Leave. So do /exit and Ctrl-D."""
        self._has_ended = True


def _say(text: str) -> None:
    click.echo(text, err=True)


def _parse_path(text: str) -> Path:
    """Read a file's name, which a terminal quotes or escapes when the file is dropped on it."""
    with contextlib.suppress(ValueError):  # An unclosed quote is an apostrophe.
        if len(words := shlex.split(text)) == 1:
            text = words[0]
    return home_expanded(text)
