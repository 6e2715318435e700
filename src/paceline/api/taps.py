"""Switching hidden states on, which libllama aborts on where a graph lacks them."""

from collections.abc import Sequence

from paceline.engine.compute_thread import compute_thread
from paceline.native.context import Context
from paceline.native.hidden import Tap
from paceline.native.rehearsal import Part, obstacle


def switch_on(context: Context, taps: Sequence[Tap]) -> str | None:
    """In a context that is still empty. Returns the reason, if it cannot be done."""
    files = context.model.files
    layers = sorted({tap for tap in taps if isinstance(tap, int)})
    if layers and (reason := obstacle(Part(files, context.options), layers)):
        return reason
    context.tap(taps)
    if set(taps).difference(layers) and not compute_thread.call(context.has_mtp_rows):
        return f"libllama's {files.architecture} graph has no MTP rows"
    return None
