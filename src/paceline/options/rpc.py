"""The options of using RPC workers, and of being one."""

import re

from pydantic import field_validator

from paceline.options.base import MAX_THREADS, Names, Options, option

_ADDRESS = re.compile(r"[\w.-]+:(\d{1,5})", re.ASCII)  # ggml has no IPv6
_MOST_WORKERS = 15  # ggml schedules over 16 back ends, and the CPU is one


class RpcOptions(Options):
    rpc: Names = option((), "Workers to use as devices, each as host:port.")

    @field_validator("rpc")
    @classmethod
    def _addresses(cls, addresses: tuple[str, ...]) -> tuple[str, ...]:
        for address in addresses:
            if not (match := _ADDRESS.fullmatch(address)) or not 0 < int(match[1]) < 2**16:
                raise ValueError("each should be host:port, with a name or an IPv4 address")
        if len(set(addresses)) < len(addresses):
            raise ValueError("it names a worker twice")
        if len(addresses) > _MOST_WORKERS:
            raise ValueError(f"it names more than {_MOST_WORKERS} workers")
        return addresses


class WorkerOptions(Options):
    """They have no variables, since LLAMA_ARG_PORT and its like are meant for the HTTP server."""

    host: str = option("127.0.0.1", "The address to listen on.", "-H", variable=False, min_length=1)
    port: int = option(50052, "The port; 0 takes a free one.", "-p", variable=False, ge=0, le=65535)
    threads: int = option(
        -1,
        "Threads; -1 is one for each physical core.",
        "-t",
        variable=False,
        ge=-1,
        le=MAX_THREADS,
    )
    device: Names = option(
        (), "Devices to offer, by name; if unset the GPUs, or else the CPU.", "-d", variable=False
    )
    cache: bool = option(
        False, "Keep large tensors on disk, so that they are sent only once.", "-c", variable=False
    )
