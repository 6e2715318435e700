"""Replicas of the server, as an application of Ray Serve.

serve run paceline.cluster.replicas:build_app model=model.gguf replicas=4
"""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.errors import OptionError, PacelineError
from paceline.options import LoadOptions, Options, RequestOptions
from paceline.options.base import unknown_option
from paceline.options.replicas import ReplicaOptions
from paceline.options.server import ServerOptions
from paceline.server.access import read_keys

if TYPE_CHECKING:
    from ray.serve import Application

_KINDS: tuple[type[Options], ...] = (ReplicaOptions, LoadOptions, RequestOptions, ServerOptions)
_LISTENING = ("host", "port", "reuse_port", "ssl_key_file", "ssl_cert_file")
_ROUTER = "ray.serve.experimental.consistent_hash_router:ConsistentHashRouter"
# Ray passes over a replica that is silent for 0.1 s, which one that is computing may well be.
_PATIENT = {"env_vars": {"RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "5"}}


def build_app(keywords: Mapping[str, Any]) -> "Application":
    """An application for `serve.run`. The keywords are `replicas`, `replica_gpus`, `fronts`, and
    the options of `paceline serve`, with underscores; their values may be text."""
    sorted_out = _sort_out(keywords)
    shape = ReplicaOptions.parse(sorted_out[ReplicaOptions])
    load = LoadOptions.parse(sorted_out[LoadOptions])
    # A replica has a working folder of its own.
    named = {name: getattr(load, name) for name in ("model", "spec_draft_model", "mmproj")}
    paths = {name: Path(value) for name, value in named.items() if value}
    load = load.model_copy(update={k: str(v.absolute()) for k, v in paths.items() if v.exists()})
    defaults = RequestOptions.parse(sorted_out[RequestOptions])
    options = ServerOptions.parse(sorted_out[ServerOptions])
    for name in _LISTENING:
        if name in options.model_fields_set:
            raise OptionError(f"Ray Serve does the listening; set {name} in its http_options.")
    if load.rpc and shape.replicas > 1:
        raise OptionError("An RPC worker serves one client, so replicas cannot share rpc.")
    if not importlib.util.find_spec("ray"):
        raise PacelineError("Replicas need Ray Serve; run `pip install 'paceline[ray]'`.")

    from ray import serve

    from paceline.cluster.loopback import start_ray_on_loopback
    from paceline.cluster.relay import Front, Replica

    keys = read_keys(options)
    start_ray_on_loopback()
    # Beyond this, a request goes to the next replica; when all are full, it waits in a front.
    # Each key has a queue of its own, so that one cannot fill them all.
    capacity = (load.slots + options.max_queue) * max(len(keys), 1)
    takes_every_core = load.threads < 1 and not shape.replica_gpus
    replicas = serve.deployment(Replica).options(
        num_replicas=shape.replicas,
        ray_actor_options={"num_cpus": max(load.threads, 1), "num_gpus": shape.replica_gpus},
        max_replicas_per_node=1 if takes_every_core else shape.replicas,
        max_ongoing_requests=capacity,
        max_queued_requests=capacity * shape.replicas,
        graceful_shutdown_timeout_s=options.drain_seconds,
        request_router_config={"request_router_class": _ROUTER},
    )
    fronts = serve.deployment(Front).options(
        num_replicas=shape.fronts,
        ray_actor_options={"num_cpus": 0, "runtime_env": _PATIENT},
        max_ongoing_requests=2 * capacity * shape.replicas + 1,  # the last one hears 503
        graceful_shutdown_timeout_s=options.drain_seconds,
    )
    return fronts.bind(replicas.bind(load, defaults, options, keys), options, keys)


def _sort_out(keywords: Mapping[str, Any]) -> dict[type[Options], dict[str, Any]]:
    sorted_out: dict[type[Options], dict[str, Any]] = {kind: {} for kind in _KINDS}
    for keyword, value in keywords.items():
        if not (kind := next((kind for kind in _KINDS if keyword in kind.keywords()), None)):
            raise unknown_option(keyword, *_KINDS)
        sorted_out[kind][keyword] = value
    return sorted_out
