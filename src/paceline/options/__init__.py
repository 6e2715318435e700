"""Typed load and request options: the one source of keywords, flags and variables."""

from paceline.options.base import Flags, Options
from paceline.options.load import LoadOptions
from paceline.options.request import RequestOptions

__all__ = ["Flags", "LoadOptions", "Options", "RequestOptions"]
