"""Turn a conversation into the text that a model was trained to continue."""

import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jinja2 import Template
from jinja2.exceptions import SecurityError

from paceline.chat.messages import Message, checked_messages
from paceline.chat.sandbox import RefusalError, compile_template
from paceline.errors import ModelError, PromptError

CHATML = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""


class ChatTemplate:
    """A model's Jinja chat template. A `source` of None or "chatml" selects ChatML.

    It is compiled on first use, so that a file with a broken one still generates from raw text.
    """

    def __init__(self, source: str | None, *, bos_token: str, eos_token: str) -> None:
        self.source = source if source and source != "chatml" else CHATML
        self._special_tokens = {"bos_token": bos_token, "eos_token": eos_token}

    def render(
        self,
        /,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        **template_kwargs: Any,
    ) -> str:
        """The prompt for the assistant's next words. Keywords become template variables.

        If the last message is the assistant's, it is left open for the model to continue.
        With `add_generation_prompt` off, the result is a transcript in which every turn is closed.
        """
        conversation = checked_messages(messages)
        if add_generation_prompt and conversation[-1]["role"] == "assistant":
            return self._continue_last(conversation, template_kwargs)
        return self._fill(conversation, add_generation_prompt, template_kwargs)

    def _continue_last(self, conversation: list[Message], variables: dict[str, Any]) -> str:
        *history, last = conversation
        if last.get("tool_calls"):
            raise PromptError(
                "The last message has tool_calls and cannot be continued; add the tools' results."
            )
        # Only the template knows what goes between the role and the words (a channel, an empty
        # thought), so let it write the whole turn, and cut where the words end.
        cut = uuid.uuid4().hex
        marked = {**last, "content": last["content"] + cut}
        opening, found, _ = self._fill([*history, marked], False, variables).partition(cut)
        return opening if found else self._fill(history, True, variables) + str(last["content"])

    def _fill(
        self, conversation: list[Message], add_generation_prompt: bool, variables: dict[str, Any]
    ) -> str:
        template = self._template
        try:
            return template.render(
                self._special_tokens | variables,
                messages=conversation,
                add_generation_prompt=add_generation_prompt,
            )
        except RefusalError as error:
            raise PromptError(
                f"The model's chat template refuses this conversation: {_clause(error)}."
            ) from error
        except (SecurityError, OverflowError, RecursionError, MemoryError) as error:
            raise ModelError(
                f"The model's chat template does what its sandbox forbids: {_clause(error)}."
            ) from error
        except Exception as error:  # A template is a program, and can fail in any way.
            raise PromptError(
                f"The model's chat template fails on this conversation: {_clause(error)}."
            ) from error

    @cached_property
    def _template(self) -> Template:
        try:
            return compile_template(self.source)
        except Exception as error:  # Python's compiler has the last word, with errors of its own.
            raise ModelError(
                f"The model's chat template is not valid Jinja: {_clause(error)}."
            ) from error


def _clause(error: Exception) -> str:
    """An error's message on one line, fit to end a sentence."""
    return " ".join(str(error).split()).rstrip(".!") or type(error).__name__
