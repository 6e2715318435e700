"""`paceline serve`: the HTTP server."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import paceline
from paceline.cli import presets
from paceline.cli.command import Command, Flag
from paceline.cli.console import add_log_file, start_logging
from paceline.cli.flags import FlagSet, unescape
from paceline.cli.llama_flags import strip_llama_flags
from paceline.cli.loading import add_load_flags, load_flags
from paceline.concurrency import wait_in_slices
from paceline.errors import OptionError
from paceline.options import LoadOptions, RequestOptions
from paceline.options.base import flag_of
from paceline.options.constraints import ConstraintOptions
from paceline.options.request import StoppingOptions
from paceline.options.server import RouteOptions, RouterOptions, ServerLimitOptions, ServerOptions
from paceline.options.source import SOURCE_OPTIONS
from paceline.runtime.factory import open_runtime
from paceline.textfiles import read_text

if TYPE_CHECKING:
    from paceline.server.listening import Server
    from paceline.server.router.catalog import Preset

logger = logging.getLogger(__name__)

_request_flags, _server_flags = FlagSet(RequestOptions), FlagSet(ServerOptions)
_router_flags = FlagSet(RouterOptions)
_ONE_MODEL_OPTIONS = {"alias", "hf_file", "shard", "mmproj", "mmproj_url"}
# Listening and access are the router's, whatever a preset says.
_PER_MODEL_SERVER_OPTIONS = {*RouteOptions.model_fields, *ServerLimitOptions.model_fields}
_Start = Callable[[], "Server"]
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_flag = partial(click.option, cls=Flag)


class _ServeCommand(Command):
    """The click command class of `serve`, which also handles flags that only llama-server has."""

    last_setting_wins = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args, ctx.meta["warnings"] = strip_llama_flags(args, self.count_values(ctx))
        return super().parse_args(ctx, args)


class _StopSignals:
    """Counts the SIGTERM and SIGINT signals that ask the server to stop.

    Raising an exception from the handler is not enough. Python drops one that is raised in a
    callback or a finalizer, and one that is raised during the shutdown would cut that short.
    """

    def __init__(self) -> None:
        self.count = 0
        self._raises = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: object) -> None:
        self.count += 1
        if self._raises:
            raise KeyboardInterrupt

    def run_interruptibly(self, work: Callable[[], None]) -> None:
        """Run `work`, and return early if SIGTERM or SIGINT arrives."""
        with contextlib.suppress(KeyboardInterrupt):
            try:
                self._raises = True
                if not self.count:
                    work()
            finally:
                self._raises = False

    def wait(self, seconds: float) -> bool:
        """Sleep for `seconds`, and return whether SIGTERM or SIGINT has arrived."""
        time.sleep(seconds)
        return self.count > 0


@add_load_flags
@_request_flags
@_router_flags
@_server_flags
@click.command(
    cls=_ServeCommand,
    examples="""
        paceline serve HuggingFaceTB/SmolLM2-360M-Instruct
        paceline serve --models-dir ~/models --models-max 2
        paceline serve -m model.gguf -md small.gguf -c 16384 --port 8000
        paceline serve model.gguf --host 0.0.0.0 --api-key secret --metrics
    """,
    common="host port api_key cors_origins metrics model alias ctx_size threads parallel "
    "spec_type spec_draft_model gpu_layers cache_ram prompt_cache_dir models_dir models_max",
)
@click.argument("arguments", nargs=-1, metavar="[MODEL]...")
@_flag(
    "--grammar-file",
    type=_FILE,
    help="Read --grammar from this file.",
    topic=ConstraintOptions.topic,
)
@_flag(
    "-jf",
    "--json-schema-file",
    type=_FILE,
    help="Read --json-schema from this file.",
    topic=ConstraintOptions.topic,
)
@_flag(
    "--escape/--no-escape",
    "-e",
    default=True,
    help=r"Read escapes such as \n in stop strings and DRY's sequence breakers. [default: on]",
    topic=StoppingOptions.topic,
)
@_flag(
    "--log-file",
    envvar="LLAMA_ARG_LOG_FILE",
    metavar="FILE",
    help="Append the log to this file too.",
    topic="Logging",
)
@_flag("--log-disable", is_flag=True, help="Log nothing.", topic="Logging")
@click.help_option("-h", "--help", "--usage")
@click.version_option(paceline.__version__, prog_name="paceline")
@click.pass_context
def serve(ctx: click.Context, /, arguments: tuple[str, ...], **values: Any) -> None:
    """Serve models to OpenAI, Anthropic, Ollama and llama-server clients.

    With one MODEL, that answers every request. With none or several, a request's `model` chooses
    among them and the others on this machine, and each is loaded on first use.

    It takes llama-server's command line. Request options, such as --temperature, set the defaults
    for requests.
    """
    if values["log_disable"]:
        values |= {"verbose": False, "verbosity": 0}
    start_logging(values["verbosity"], verbose=values["verbose"])
    if values["log_file"]:
        add_log_file(values["log_file"])
    for warning in ctx.meta["warnings"]:
        logger.warning("%s", warning)
    options = ServerOptions.parse(_server_flags.read(values))
    limits = RouterOptions.parse(_router_flags.read(values))
    keywords = load_flags.read(values)
    # A model on the command line replaces one in the environment.
    sources = {name: values[name] for name in SOURCE_OPTIONS if values[name]}
    if not sources and not arguments:
        sources = {name: keywords[name] for name in SOURCE_OPTIONS & keywords.keys()}
    if sources and arguments:
        raise click.UsageError(f"Unexpected argument {arguments[0]!r}; give all models alike.")
    models = (LoadOptions.parse(sources).source,) if sources else arguments

    if len(models) == 1 and not limits.models_dir and not limits.models_preset:
        keywords = {key: keywords[key] for key in keywords.keys() - SOURCE_OPTIONS}
        load_options = LoadOptions.parse(keywords | (sources or {"model": models[0]}))
        start = _plan_one(load_options, _read_request_defaults(values), options)
    else:
        start = _plan_several(ctx, models, limits, options)

    signals = _StopSignals()
    with contextlib.closing(start()) as server:
        signals.run_interruptibly(server.service.load)
        if not signals.count:
            logger.info("Listening on %s", " and ".join(server.urls))
            wait_in_slices(signals.wait)
            logger.info("Finishing the requests that have begun; a second signal ends them.")
            server.drain(lambda: signals.count > 1)


def _plan_one(load: LoadOptions, defaults: RequestOptions, options: ServerOptions) -> _Start:
    from paceline.server.listening import serve_model  # the other commands start faster without it

    return partial(serve_model, options, lambda: open_runtime(load, defaults))


def _plan_several(
    ctx: click.Context, models: Sequence[str], limits: RouterOptions, options: ServerOptions
) -> _Start:
    from paceline.server.router.app import serve_models
    from paceline.server.router.catalog import Catalog

    if given := sorted(load_flags.read(ctx.params).keys() & _ONE_MODEL_OPTIONS):
        raise click.UsageError(
            f"{flag_of(given[0])} is for one model; put it in a --models-preset."
        )
    catalog = Catalog(models, limits, partial(_read_presets, ctx, limits.models_preset))
    return partial(serve_models, catalog, limits, options)


def _read_presets(ctx: click.Context, path: Path | None) -> dict[str, "Preset"]:
    """Read each section's settings. The command line overrides them, and they override `[*]`."""
    sections = presets.read_sections(path) if path else {"*": {}}
    result = {}
    for name in dict.fromkeys(["*", *sections]):
        try:
            result[name] = _build_preset(ctx, sections["*"], sections[name])
        except (click.UsageError, OptionError) as error:
            raise OptionError(f"In [{name}] of {path}: {error}" if path else str(error)) from None
    return result


def _build_preset(ctx: click.Context, *sections: Mapping[str, str]) -> "Preset":
    from paceline.server.router.catalog import Preset

    assert isinstance(ctx.command, Command)
    own: dict[str, Any] = {}
    for section in sections:
        own |= presets.parse_section(ctx.command, section)
    if own.keys() & {"api_key", "api_key_file"}:  # Ignoring it would leave the server open.
        raise OptionError("API keys are for all models; give --api-key on the command line.")
    values = ctx.params | own | presets.given_values(ctx)
    # Only a section names its model. Those of the command line are served beside it.
    load = {
        key: value for key, value in load_flags.read(values).items() if key not in SOURCE_OPTIONS
    }
    source = {key: own[key] for key in SOURCE_OPTIONS & own.keys()}
    LoadOptions.parse(load | (source or {"model": "any"}))
    server = {key: values[key] for key in own.keys() & _PER_MODEL_SERVER_OPTIONS}
    ServerOptions.parse(server)
    extras = {key.replace("_", "-"): value for each in sections for key, value in each.items()}
    return Preset(
        load | source,
        _read_request_defaults(values),
        server,
        presets.is_switched_on("load-on-startup", extras.get("load-on-startup", "false")),
        presets.read_seconds("stop-timeout", extras.get("stop-timeout", str(Preset.stop_timeout))),
    )


def _read_request_defaults(values: Mapping[str, Any]) -> RequestOptions:
    values = dict(values)
    for name in ("grammar", "json_schema"):
        if path := values[f"{name}_file"]:
            if values[name] is not None:
                raise click.UsageError(f"Give {flag_of(name)} or {flag_of(name)}-file, not both.")
            values[name] = read_text(path)
    if values["escape"]:
        for name in ("stop", "dry_sequence_breakers"):
            values[name] = tuple(map(unescape, values[name] or ()))
    return RequestOptions.parse(_request_flags.read(values))
