"""The options of the HTTP server, as opposed to those of its model."""

from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from paceline.options.base import Folder, Names, Options, PlainPath, as_sequence, option


class ListeningOptions(Options):
    topic = "Listening"

    host: Names = option(
        ("127.0.0.1",), "Listen on these addresses. A path that ends in .sock is a Unix socket."
    )
    port: int = option(8080, "Listen on this port. 0 takes a free one.", ge=0, le=65535)
    reuse_port: bool = option(False, "Let other processes listen on the same port.")
    api_prefix: str = option(
        "", "Put this path before every route, such as /llm.", pattern=r"^(/[\w.~-]+)*/?$"
    )
    ssl_key_file: PlainPath | None = option(
        None, "Serve HTTPS with the private key in this PEM file."
    )
    ssl_cert_file: PlainPath | None = option(
        None, "Serve HTTPS with the certificate in this PEM file."
    )

    @model_validator(mode="after")
    def _check_listening_options(self) -> Self:
        if (self.ssl_key_file is None) != (self.ssl_cert_file is None):
            raise ValueError("Give both ssl_key_file and ssl_cert_file")
        if not self.host:
            raise ValueError("Name at least one host")
        return self


class AccessOptions(Options):
    topic = "Access"

    api_key: Names = option(
        (),
        "Clients must send one of these API keys. If unset, LLAMA_API_KEY is used.",
        env=False,
        repr=False,
    )
    api_key_file: Annotated[tuple[PlainPath, ...], BeforeValidator(as_sequence)] = option(
        (), "Read API keys from this file, one on each line."
    )
    cors_origins: Names = option(
        (), "Web pages from these origins may call the server. * allows all."
    )
    cors_methods: str = option(
        "GET, POST, DELETE, OPTIONS", "Cross-origin requests may use these methods."
    )
    cors_headers: str = option("*", "Cross-origin requests may send these headers.")
    cors_credentials: bool = option(True, "Cross-origin requests may send credentials.")


class RouteOptions(Options):
    topic = "Routes"

    ui: bool = option(True, "Serve the chat page at /.", "--webui", negations="--no-webui")
    slots: bool = option(True, "Serve the state of the slots at /slots.", env="ENDPOINT_SLOTS")
    metrics: bool = option(False, "Serve Prometheus metrics at /metrics.", env="ENDPOINT_METRICS")
    props: bool = option(False, "Accept POST /props.", env="ENDPOINT_PROPS")
    slot_save_path: Folder | None = option(
        None, "Let clients save slots to this folder, and restore them from it."
    )
    responses_ram: int = option(
        128,
        "Store up to this many MiB of Responses API responses for each API key. 0 stores none.",
        ge=0,
    )
    truncate: bool = option(
        False,
        "Truncate an input that is too long to embed or rerank, unless its request says not to.",
    )


class ServerLimitOptions(Options):
    topic = "Limits and timeouts"

    max_queue: int = option(
        64, "This many requests may wait for each API key. Further ones get status 503.", ge=0
    )
    timeout: float = option(
        3600, "Give up on a client that stalls for this many seconds.", "-to", gt=0, le=1e9
    )
    sse_ping_interval: float = option(
        30,
        "Send a keep-alive comment on a stream that has been silent for this many seconds. -1 is "
        "never.",
        ge=-1,
        le=1e9,
    )
    sleep_idle_seconds: float = option(
        -1, "Unload a model after this many idle seconds. -1 is never.", env=False, ge=-1, le=1e9
    )
    drain_seconds: float = option(
        30, "Let running requests go on for this many seconds after SIGTERM.", ge=0, le=1e9
    )


class ServerOptions(ListeningOptions, AccessOptions, RouteOptions, ServerLimitOptions):
    """All the options of the HTTP server. Each base class holds one topic."""


class RouterOptions(Options):
    """The options of a server with several models."""

    topic = "Several models"

    models_dir: PlainPath | None = option(None, "Also serve the GGUF files in this folder.")
    models_preset: PlainPath | None = option(
        None, "Read further models, and each model's flags, from this INI file."
    )
    models_max: int = option(4, "Keep at most this many models loaded. 0 is no limit.", ge=0)
    models_memory_margin: int = option(
        0, "Unload idle models until a new one leaves this many MiB of RAM free.", ge=0
    )
    models_autoload: bool = option(True, "Load a model when a request names it.")
