"""The models that a router offers, with their names and settings."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from paceline.api.fit import fit
from paceline.chat.strings import without_surrogates
from paceline.errors import ModelError, OptionError, PacelineError
from paceline.hub import locate_model, resolve_model
from paceline.hub.folders import LocalModel, folder_models
from paceline.hub.local import is_complete, local_models
from paceline.hub.matching import file_stem, match_name
from paceline.hub.names import public_name
from paceline.native.child_process import ChildError, call_in_child
from paceline.options import LoadOptions, RequestOptions
from paceline.options.server import RouterOptions
from paceline.options.source import SOURCE_OPTIONS
from paceline.server.errors import HttpError
from paceline.storage import explain_os_errors

logger = logging.getLogger(__name__)

EVERY_MODEL = "*"
"""The name of the preset for the models that have none of their own."""
_MAX_LISTED_NAMES = 100  # in an error message


@dataclass(frozen=True)
class Preset:
    """A model's settings, from its section of the preset file and from the command line."""

    load: Mapping[str, Any] = field(default_factory=dict)
    """The keywords of its load options, which may name the model's file."""
    defaults: RequestOptions = field(default_factory=RequestOptions)
    server: Mapping[str, Any] = field(default_factory=dict)
    """The keywords of the server options that may differ between models."""
    load_on_startup: bool = False
    stop_timeout: float = 60
    """The seconds that its process gets to save its conversations. The default is a judgement."""


@dataclass(frozen=True)
class ModelEntry:
    """A model that the router offers."""

    name: str
    path: Path | None
    """Its file, or None if a preset names a model that is not on this machine."""
    load: LoadOptions
    preset: Preset
    is_default: bool = False
    aliases: tuple[str, ...] = ()


class Catalog:
    """The models that were named, those of the folder and the presets, and those on this machine.

    Of two models with one name, the first in that order is offered.
    """

    def __init__(
        self,
        named: Sequence[str],
        options: RouterOptions,
        read_presets: Callable[[], Mapping[str, Preset]],
    ) -> None:
        self._named: dict[str, str] = {}
        for source in dict.fromkeys(named):
            if (name := without_surrogates(_name_for_requests(source))) in self._named:
                raise OptionError(f"Two models have the name {name}; tell them apart in a preset.")
            self._named[name] = source
        self._folder = options.models_dir
        if self._folder and not self._folder.is_dir():
            raise OptionError(f"Invalid models_dir: there is no folder {self._folder}.")
        self._read_presets = read_presets
        self._presets = read_presets()
        self.entries: dict[str, ModelEntry] = {}
        self.refresh()
        for name in self._presets.keys() - {EVERY_MODEL} - self.entries.keys():
            logger.warning("The preset [%s] has no `model`, and no model has its name.", name)

    def download_wanted_models(self) -> None:
        """Download the models that were named or that load on startup, since no request may."""
        for entry in list(self.entries.values()):
            if entry.name in self._named or entry.preset.load_on_startup:
                _download(entry.load)
        self.refresh()

    def refresh(self, *, reread_presets: bool = False) -> None:
        """Look for models again. This reads the disk, so the event loop must not call it."""
        if reread_presets:
            self._presets = self._read_presets()
        entries: dict[str, ModelEntry] = {}
        with explain_os_errors("list the models"):
            for entry in self._configured_entries():
                entries.setdefault(entry.name, entry)
            named_files = {entries[name].path: name for name in self._named}
            for entry in map(self._discovered_entry, local_models(drafts=False)):
                if entry.name in entries:
                    continue
                # One file must not be loaded twice, just because a client has its other name.
                if (name := named_files.get(entry.path)) and entry.name not in self._presets:
                    aliases = (*entries[name].aliases, entry.name)
                    entries[name] = replace(entries[name], aliases=aliases)
                else:
                    entries[entry.name] = entry
        self.entries = entries

    def find(self, name: str) -> ModelEntry | None:
        """Find a model by its full or short name, or an alias. Raise 400 if several match."""
        entries = self.entries
        if entry := entries.get(name):
            return entry
        if entry := next((each for each in entries.values() if name in each.aliases), None):
            return entry
        try:
            # What the server was started with comes before whatever else is on the machine.
            named = [entries[each] for each in self._named]
            return match_name(name, named) or match_name(name, list(entries.values()))
        except ModelError as error:
            raise HttpError(400, str(error)) from None

    def describe_choices(self) -> str:
        names = list(self.entries)
        if not names:
            return "There are no models; `paceline pull` gets one."
        more = ", and more in /v1/models" if len(names) > _MAX_LISTED_NAMES else ""
        return f"The models are {', '.join(names[:_MAX_LISTED_NAMES])}{more}."

    def _configured_entries(self) -> Iterator[ModelEntry]:
        for name, source in self._named.items():
            yield self._locate(self._build_entry(name, {"model": source}))
        for name, preset in self._presets.items():
            if name != EVERY_MODEL and preset.load.keys() & SOURCE_OPTIONS:
                yield self._locate(self._build_entry(name, {}))
        if self._folder and self._folder.is_dir():
            yield from map(self._discovered_entry, filter(is_complete, folder_models(self._folder)))

    def _discovered_entry(self, model: LocalModel) -> ModelEntry:
        # By its name, a model also has its repository's projector and head.
        source: dict[str, Any] = {"model": model.name if model.origin == "hub" else model.path}
        if model.projector:
            source["mmproj"] = model.projector
        is_address = model.origin == "url" or model.name.startswith("/")
        name = without_surrogates(file_stem(model.path) if is_address else model.name)
        entry = self._build_entry(name, source)
        return replace(entry, path=model.path, is_default=model.is_default)

    def _build_entry(self, name: str, source: Mapping[str, Any]) -> ModelEntry:
        preset = self._presets.get(name, self._presets[EVERY_MODEL])
        keywords = dict(preset.load)
        if source:
            keywords = {key: keywords[key] for key in keywords.keys() - SOURCE_OPTIONS}
        if keywords.get("mmproj_auto") is False:
            source = {"model": source["model"]} if source else {}
        load = LoadOptions.parse({**source, **keywords})
        return ModelEntry(
            name, None, load.model_copy(update={"alias": (name,)}), preset, aliases=load.alias
        )

    @staticmethod
    def _locate(entry: ModelEntry) -> ModelEntry:
        with suppress(PacelineError):
            return replace(entry, path=locate_model(entry.load.source, hf_file=entry.load.hf_file))
        return entry


def _name_for_requests(source: str) -> str:
    """Name a model of the command line. A request names no path, so a file goes by its stem."""
    name = public_name(source)
    path = Path(name).expanduser()
    if "://" in name and path.suffix.lower() == ".gguf":
        return file_stem(path)
    is_local = os.path.lexists(path) or os.path.lexists(str(path).rpartition(":")[0])
    return file_stem(Path(os.path.normpath(path.absolute()))) if is_local else name


def _download(options: LoadOptions) -> None:
    """Get all that a load would download: the model, and its drafters and projector."""
    resolve_model(
        options.source, hf_file=options.hf_file, hf_token=options.hf_token, offline=options.offline
    )
    sources = (options.source, options.draft_source, options.mmproj, options.mmproj_url)
    if not options.offline and not all(Path(each).is_file() for each in sources if each):
        try:
            call_in_child(partial(fit, **options.given()))  # so that this process uses no GPU
        except ChildError as error:
            raise ModelError(f"Cannot load {options.alias[0]}: {error.reason}.") from None
