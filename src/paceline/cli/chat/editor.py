"""Reading the user's messages, with editing, completion and a history."""

import logging
import os
import re
import select
import termios
import threading
import tty
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import Completer, NestedCompleter, WordCompleter, merge_completers
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02  # the longest that the next prompt waits for the thread that reads ahead

COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)
"""A command and its argument. A text that begins with a path, such as /etc/hosts, is no command."""


def _history_path() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state, "paceline/history")


class _PrivateHistory(FileHistory):
    """A history file that only its owner can read. The chat goes on if the file cannot be used."""

    def load_history_strings(self) -> Iterable[str]:
        try:
            return super().load_history_strings()
        except OSError:  # Storing the first message reports it.
            return []

    def store_string(self, string: str) -> None:
        path = Path(os.fsdecode(self.filename))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            if path.is_file():  # and not a link to /dev/null
                path.chmod(0o600)
            super().store_string(string)
        except OSError as error:
            logger.warning("\nCannot write the history to %s: %s.", path, error.strerror)


class MessageEditor:
    """Reads one message or command at a time. `completers` has an entry for each command."""

    def __init__(self, completers: Mapping[str, Completer | None], *, keeps_history: bool) -> None:
        is_command = Condition(lambda: bool(COMMAND.fullmatch(self._session.default_buffer.text)))
        keys = KeyBindings()
        keys.add("enter", filter=~is_searching)(_on_enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        keys.add("tab", filter=~is_command)(lambda event: event.current_buffer.insert_text("\t"))
        names = WordCompleter(list(completers), sentence=True)  # A word has no slash.
        arguments = NestedCompleter(dict(completers))
        self._session: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation=lambda width, line, wraps: "" if wraps else ". ",
            key_bindings=keys,
            completer=merge_completers([names, arguments], deduplicate=True),
            complete_while_typing=False,
            reserve_space_for_menu=4,
            history=_PrivateHistory(_history_path()) if keeps_history else InMemoryHistory(),
            output=create_output(always_prefer_tty=True),  # stdout may be a file of the replies
        )

    def read(self) -> str | None:
        """Read what the user enters, or None at the end of input. Ctrl-C gives an empty text."""
        try:
            return self._session.prompt()
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None

    @contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """Keep what is typed or pasted during the block, such as a reply, for the next `read`.

        The terminal would echo it into the reply, cut long lines, and discard it at Ctrl-C.
        """
        keyboard, output = self._session.input, self._session.output
        has_ended = threading.Event()

        def read_keys() -> None:
            while not has_ended.is_set() and not keyboard.closed:
                if select.select([keyboard.fileno()], [], [], _POLL_SECONDS)[0]:
                    store_typeahead(keyboard, keyboard.read_keys())

        with keyboard.raw_mode():
            modes = termios.tcgetattr(keyboard.fileno())
            modes[tty.LFLAG] |= termios.ISIG | termios.NOFLSH  # Ctrl-C is still a signal.
            termios.tcsetattr(keyboard.fileno(), termios.TCSANOW, modes)
            output.enable_bracketed_paste()
            output.flush()
            (reader := threading.Thread(target=read_keys, daemon=True)).start()
            try:
                yield
            finally:
                has_ended.set()
                reader.join()
                output.disable_bracketed_paste()
                output.flush()


def _on_enter(event: KeyPressEvent) -> None:
    """Send the text, unless the line ends with a backslash or is in the middle of a paste."""
    buffer = event.current_buffer
    if buffer.text.endswith("\\") and buffer.document.is_cursor_at_the_end:
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    elif _is_text_waiting(event) and not COMMAND.fullmatch(buffer.text):
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def _is_text_waiting(event: KeyPressEvent) -> bool:
    """Whether more text came together with a key press.

    That reveals a paste which the terminal has not marked as one.
    """
    waiting = event.app.key_processor.input_queue
    waiting.extend(event.app.input.read_keys())  # A long paste takes several reads.
    return bool(waiting) and (waiting[0].data.isprintable() or waiting[0].data.isspace())
