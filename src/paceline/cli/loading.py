"""What every command that loads a model shares: its flags, and its MODEL argument."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import click

from paceline.cli.flags import FlagSet
from paceline.cli.log import DEFAULT_VERBOSITY, MOST_VERBOSE, start_log
from paceline.native.devices import Device, list_devices
from paceline.options import LoadOptions
from paceline.options.rpc import RpcOptions

_SOURCES = ("model", "hf_repo", "model_url")
_load_flags = FlagSet(LoadOptions)


def loads_model(command: click.Command) -> click.Command:
    command.params += [
        click.Option(["-v", "--verbose", "--log-verbose"], is_flag=True, help="Log everything."),
        click.Option(
            ["-lv", "--verbosity", "--log-verbosity"],
            type=click.IntRange(0, MOST_VERBOSE, clamp=True),
            default=DEFAULT_VERBOSITY,
            envvar="LLAMA_ARG_LOG_VERBOSITY",
            help="1 errors, 2 warnings, 3 information, 4 libllama's warnings, 5 everything. [3]",
        ),
        click.Option(
            ["--list-devices"],
            is_flag=True,
            expose_value=False,
            callback=_print_devices,
            help="List the devices that this build can use, and exit.",
        ),
    ]
    _load_flags(command)
    rpc = next(param for param in command.params if param.name == "rpc")
    rpc.is_eager = True  # --list-devices needs it, wherever it stands
    return command


def read_load_flags(
    arguments: Sequence[str], values: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Start the log. Return the load keywords, and the arguments that follow MODEL."""
    start_log(values["verbosity"], verbose=values["verbose"])
    keywords = _load_flags.read(values)
    rest = list(arguments)
    named = {name: values[name] for name in _SOURCES if values[name] is not None}
    from_variable = any(name in keywords for name in _SOURCES)
    # With a model in a variable, a lone argument is a prompt unless it names a model.
    if not named and rest and (not from_variable or len(rest) > 1 or _names_a_model(rest[0])):
        named = {"model": rest.pop(0)}
    if others := [word for word in rest if word.endswith(".gguf") and os.access(word, os.F_OK)]:
        first = next(iter(named.values()), None) or "the model in the environment"
        raise click.UsageError(f"Give one model, not both {first} and {others[0]}.")
    if not named and not from_variable:
        raise click.UsageError("Name a model: a GGUF file, a folder, or owner/repo[:QUANT].")
    if named:
        keywords = {name: value for name, value in keywords.items() if name not in _SOURCES} | named
    return keywords, rest


def _names_a_model(text: str) -> bool:
    is_one_word = len(text.split()) == 1
    return os.access(text, os.F_OK) or (is_one_word and ("/" in text or text.endswith(".gguf")))


def _print_devices(ctx: click.Context, _param: click.Parameter, is_given: bool) -> None:
    if is_given:
        for device in list_devices(RpcOptions.parse(FlagSet(RpcOptions).read(ctx.params)).rpc):
            click.echo(describe_device(device))
        ctx.exit()


def describe_device(device: Device) -> str:
    memory = f"{device.total_bytes >> 20} MiB, {device.free_bytes >> 20} MiB free"
    return f"{device.name}: {device.description} ({memory})"
