"""The options of `paceline serve` itself."""

from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from paceline.options.base import Folder, Names, Options, PlainPath, listed, option


class ServerOptions(Options):
    host: Names = option(("127.0.0.1",), "Addresses to listen on, or paths that end in .sock.")
    port: int = option(8080, "The port; 0 takes a free one.", ge=0, le=65535)
    reuse_port: bool = option(False, "Let other processes listen on the same port.")
    api_prefix: str = option(
        "", "A path before every route, as in /llm.", pattern=r"^(/[\w.~-]+)*/?$"
    )
    ssl_key_file: PlainPath | None = option(None, "A PEM private key, for HTTPS.")
    ssl_cert_file: PlainPath | None = option(None, "Its certificate.")

    api_key: Names = option(
        (), "Keys that clients must send; LLAMA_API_KEY if unset.", variable=False, repr=False
    )
    api_key_file: Annotated[tuple[PlainPath, ...], BeforeValidator(listed)] = option(
        (), "A file with a key on each line."
    )
    cors_origins: Names = option((), "Origins whose pages may call the server, or *.")
    cors_methods: str = option("GET, POST, DELETE, OPTIONS", "The methods that they may use.")
    cors_headers: str = option("*", "The headers that they may send.")
    cors_credentials: bool = option(True, "Let them send credentials.")

    ui: bool = option(True, "Serve the page at /.", "--webui", negations="--no-webui")
    slots: bool = option(True, "Serve /slots.", variable="ENDPOINT_SLOTS")
    metrics: bool = option(False, "Serve /metrics.", variable="ENDPOINT_METRICS")
    props: bool = option(False, "Accept POST /props.", variable="ENDPOINT_PROPS")
    slot_save_path: Folder | None = option(None, "A folder in which clients may save slots.")
    responses_ram: int = option(128, "MiB for each API key's stored responses; 0 is none.", ge=0)

    max_queue: int = option(64, "Requests of an API key that may wait; more get 503.", ge=0)
    timeout: float = option(3600, "Seconds that a client may stall.", "-to", gt=0, le=1e9)
    sse_ping_interval: float = option(
        30, "Seconds of silence before a stream gets a comment; -1 is never.", ge=-1, le=1e9
    )
    sleep_idle_seconds: float = option(
        -1, "Free the model when idle for this long; -1 is never.", variable=False, ge=-1, le=1e9
    )
    drain_seconds: float = option(30, "How long requests may go on after SIGTERM.", ge=0, le=1e9)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if (self.ssl_key_file is None) != (self.ssl_cert_file is None):
            raise ValueError("Give both ssl_key_file and ssl_cert_file")
        if not self.host:
            raise ValueError("Name at least one host")
        return self
