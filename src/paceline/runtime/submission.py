"""A handle for cancelling a request, even while another thread is still tokenizing it."""

from paceline.engine.request import Listener, Request
from paceline.inputs.prompts import AnyPrompt
from paceline.options import RequestOptions
from paceline.runtime.base import Runtime


class Submission:
    """A handle that submits one request. Any thread may cancel it, even while it is tokenized."""

    def __init__(self, runtime: Runtime, listener: Listener, *, streams: bool = False) -> None:
        self._runtime = runtime
        self._listener = listener
        self._streams = streams
        self._cancellations = runtime.cancellations
        self._request: Request | None = None
        self._is_cancelled = False

    def submit(self, prompt: AnyPrompt, options: RequestOptions) -> None:
        """Submit the request, or raise if the prompt is bad. The listener gets the result."""
        self._request = self._runtime.submit(prompt, options, self._listener, streams=self._streams)
        if self._is_cancelled or self._runtime.cancellations != self._cancellations:
            self.cancel()

    def submit_or_report(self, prompt: AnyPrompt, options: RequestOptions) -> None:
        """Submit the request, and give the listener any error instead of raising it."""
        try:
            self.submit(prompt, options)
        except Exception as error:
            self._listener(error)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._request:
            self._runtime.cancel(self._request)
