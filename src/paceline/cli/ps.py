"""`paceline ps`: list the models that a running server has loaded."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from paceline.cli.command import Command
from paceline.cli.console import print_table
from paceline.storage import format_size

_TIMEOUT_SECONDS = 30


@click.command(
    cls=Command,
    examples="""
        paceline ps
        paceline ps --url https://example.com/llm --api-key secret
    """,
)
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=8080,
    envvar="LLAMA_ARG_PORT",
    metavar="N",
    help="The port of a server on this machine. [default: 8080]",
)
@click.option("--url", help="The server's URL with any --api-prefix, or its socket's path.")
@click.option("--api-key", envvar="LLAMA_API_KEY", help="The API key, or else LLAMA_API_KEY.")
@click.option("--json", "as_json", is_flag=True, help="Print the list of /api/ps as JSON.")
def ps(port: int, url: str | None, api_key: str | None, as_json: bool) -> None:
    """List the models that a running server has loaded."""
    models = _fetch_models(url or f"http://127.0.0.1:{port}", api_key)
    if as_json:
        click.echo(json.dumps(models))
    elif not models:
        click.echo("No model is loaded.", err=True)
    else:
        rows = [("NAME", "MEMORY", "DEVICE", "CONTEXT", "UNLOADS"), *map(_format_row, models)]
        print_table(rows, left_aligned=(0, 2, 4))


def _fetch_models(url: str, api_key: str | None) -> list[dict[str, Any]]:
    import httpx2  # the other commands start faster without it

    is_socket = url.endswith(".sock")
    key = next(iter((api_key or "").replace(",", " ").split()), None)
    try:
        with httpx2.Client(
            base_url="http://localhost" if is_socket else url,
            transport=httpx2.HTTPTransport(uds=url if is_socket else None),
            headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
            timeout=_TIMEOUT_SECONDS,
        ) as client:
            response = client.get("/api/ps")
        if response.status_code == httpx2.codes.UNAUTHORIZED:
            raise click.ClickException(f"The server at {url} needs a valid --api-key.")
        if response.status_code == httpx2.codes.SERVICE_UNAVAILABLE:
            raise click.ClickException(f"The server at {url} is still loading its model.")
        return list(response.raise_for_status().json()["models"])
    except (httpx2.TransportError, httpx2.InvalidURL) as error:
        message = f"No server answers at {url} ({error}); give its --port or --url."
        raise click.ClickException(message) from None
    except (httpx2.HTTPStatusError, ValueError, LookupError, TypeError):
        raise click.ClickException(f"The server at {url} is not Paceline.") from None


def _format_row(model: dict[str, Any]) -> tuple[str, str, str, str, str]:
    left = datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)
    seconds = max(0, round(left.total_seconds()))
    return (
        model["name"],
        format_size(model["size"]),
        "gpu" if model["size_vram"] else "cpu",
        str(model["context_length"]),
        "never" if left > timedelta(days=365) else f"in {timedelta(seconds=seconds)}",
    )
