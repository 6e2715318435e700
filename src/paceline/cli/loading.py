"""The flags and the MODEL argument of every command that loads a model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import click

from paceline.cli.command import Flag
from paceline.cli.console import DEFAULT_VERBOSITY, MAX_VERBOSITY, start_logging
from paceline.cli.flags import FlagSet
from paceline.native.devices import Device, list_devices
from paceline.options import LoadOptions
from paceline.options.devices import DeviceOptions
from paceline.options.rpc import RpcOptions
from paceline.options.source import SOURCE_OPTIONS

load_flags = FlagSet(LoadOptions)


def add_load_flags(command: click.Command) -> click.Command:
    """Decorate a command with the flags of the load options and of logging."""
    load_flags(command)
    command.params += [
        Flag(
            ["--list-devices"],
            is_flag=True,
            expose_value=False,
            callback=_print_devices,
            help="List the devices that this build can use, and exit.",
            topic=DeviceOptions.topic,
        ),
        Flag(
            ["-v", "--verbose", "--log-verbose"],
            is_flag=True,
            help="Log everything.",
            topic="Logging",
        ),
        Flag(
            ["-lv", "--verbosity", "--log-verbosity"],
            type=click.IntRange(0, MAX_VERBOSITY, clamp=True),
            default=DEFAULT_VERBOSITY,
            envvar="LLAMA_ARG_LOG_VERBOSITY",
            metavar="N",
            help="Log up to this level: 1 errors, 2 warnings, 3 information, 4 libllama's "
            f"warnings, 5 everything. [default: {DEFAULT_VERBOSITY}]",
            topic="Logging",
        ),
    ]
    rpc = next(param for param in command.params if param.name == "rpc")
    rpc.is_eager = True  # so that --list-devices sees it, whichever of them comes first
    return command


def read_load_flags(
    arguments: Sequence[str], values: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Start logging, and return the load options as keywords, and the arguments after MODEL.

    A model on the command line, as a flag or an argument, replaces one in the environment.
    """
    start_logging(values["verbosity"], verbose=values["verbose"])
    keywords = load_flags.read(values)
    rest = list(arguments)
    named = {name: values[name] for name in SOURCE_OPTIONS if values[name] is not None}
    has_env_model = any(name in keywords for name in SOURCE_OPTIONS)
    # With a model in the environment, a lone argument is a prompt unless it names a model.
    if not named and rest and (not has_env_model or len(rest) > 1 or _looks_like_model(rest[0])):
        named = {"model": rest.pop(0)}
    if others := [word for word in rest if word.endswith(".gguf") and os.access(word, os.F_OK)]:
        first = next(iter(named.values()), None) or "the model in the environment"
        raise click.UsageError(f"Give one model, not both {first} and {others[0]}.")
    if not named and not has_env_model:
        raise click.UsageError("Name a model: a GGUF file, a folder, or owner/repo[:QUANT].")
    if named:
        keywords = {
            name: value for name, value in keywords.items() if name not in SOURCE_OPTIONS
        } | named
    return keywords, rest


def _looks_like_model(text: str) -> bool:
    is_one_word = len(text.split()) == 1
    return os.access(text, os.F_OK) or (is_one_word and ("/" in text or text.endswith(".gguf")))


def _print_devices(ctx: click.Context, _param: click.Parameter, is_given: bool) -> None:
    if is_given:
        workers = RpcOptions.parse(FlagSet(RpcOptions).read(ctx.params)).rpc
        for device in list_devices(workers):
            click.echo(describe_device(device))
        ctx.exit()


def describe_device(device: Device) -> str:
    memory = f"{device.total_bytes >> 20} MiB, {device.free_bytes >> 20} MiB free"
    return f"{device.name}: {device.description} ({memory})"
