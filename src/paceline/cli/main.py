"""The `paceline` command group, and how errors and signals become its exit status."""

import logging
import os
import signal
import sys
from typing import NoReturn

import click

import paceline
from paceline.cli import EXIT_FAILURE, EXIT_INTERRUPTED, EXIT_USAGE
from paceline.cli.bench import bench
from paceline.cli.cache import cache
from paceline.cli.convert import convert
from paceline.cli.doctor import doctor
from paceline.cli.embed import embed, rerank
from paceline.cli.finetune import finetune
from paceline.cli.fit import fit
from paceline.cli.imatrix import imatrix
from paceline.cli.models import models
from paceline.cli.ps import ps
from paceline.cli.pull import pull
from paceline.cli.quantize import quantize
from paceline.cli.rm import rm
from paceline.cli.rpc_server import rpc_server
from paceline.cli.run import run
from paceline.cli.serve import serve
from paceline.cli.show import show
from paceline.errors import OptionError, PacelineError

logger = logging.getLogger(__name__)


_ALIASES = {"list": "models", "ls": "models"}  # Ollama's names


class _Group(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, _ALIASES.get(cmd_name, cmd_name))


@click.group(
    cls=_Group,
    commands=[
        *(run, serve, embed, rerank, bench, doctor, cache, rpc_server),
        *(pull, models, show, rm, ps, fit, convert, quantize, imatrix, finetune),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(paceline.__version__, prog_name="paceline")
def cli() -> None:
    """Run GGUF language models, with speculative decoding that never changes the output."""


def main() -> NoReturn:
    """Run a command and exit. A failure is reported as one line on stderr, without a traceback."""
    # SIGTERM unwinds the stack, so that child processes end and unfinished files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        status = cli.main(prog_name="paceline", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(EXIT_USAGE)
    except click.ClickException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except PacelineError as error:
        _exit_with_error(str(error), EXIT_USAGE if isinstance(error, OptionError) else EXIT_FAILURE)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(EXIT_INTERRUPTED)
    except OSError as error:
        _exit_with_error(_describe_os_error(error), EXIT_FAILURE)
    sys.exit(status if isinstance(status, int) else 0)


def _describe_os_error(error: OSError) -> str:
    """Describe an OS error in one line. If stdout is what failed, redirect it to /dev/null."""
    cause = f"{error.strerror or error}".removesuffix(".")
    try:
        # If stdout is broken, one of these fails again, whether it is buffered or not.
        sys.stdout.flush()
        os.write(1, b"")
    except OSError:
        # Otherwise Python would flush stdout again at exit, and print the error itself.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return f"{error.filename or 'Cannot write the output'}: {cause}."
    return f"{error.filename}: {cause}." if error.filename else f"{cause}."


def _exit_with_error(message: str, status: int) -> NoReturn:
    logger.debug("The command failed:", exc_info=True)
    click.echo(f"Error: {message}", err=True)
    sys.exit(status)
