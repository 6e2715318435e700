"""Paceline runs GGUF language models, with speculative decoding that never changes the output."""

import lazy_loader

from paceline.version import __version__ as __version__

# Each name in `__init__.pyi` is imported on first use. So the command handles Ctrl-C from its
# start, and running a model does not wait for the libraries that converting and training need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
