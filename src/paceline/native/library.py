"""Initializing libllama once for the process, and declaring its functions."""

import ctypes
from collections.abc import Callable
from typing import Any

from paceline.native.bindings import llama as llama
from paceline.native.log import install_log

_handle: ctypes.CDLL = llama._lib


def bind(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Declare a C function of libllama or ggml that llama-cpp-python does not bind."""
    function = _handle[name]
    function.restype = result
    function.argtypes = arguments
    return function


def bind_holding_gil(
    name: str, result: Any, *arguments: Any, library: ctypes.CDLL = _handle
) -> Callable[..., Any]:
    """Declare a C function that keeps the GIL while it runs.

    Use it for calls that take less time than handing the GIL to a waiting thread would.
    """
    return ctypes.PYFUNCTYPE(result, *arguments)((name, library))


def address_of(name: str) -> int:
    """Return the address of a function of libllama or ggml, or 0 if there is no such symbol."""
    try:
        return ctypes.cast(_handle[name], ctypes.c_void_p).value or 0
    except AttributeError:
        return 0


install_log()
llama.llama_backend_init()
