import contextlib
import os
import socket
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from paceline.folders import cache_folder


@pytest.fixture(scope="module")
def private_ray():
    """The URL of Ray Serve, on an instance of its own that keeps to loopback."""

    def bind_to_loopback():
        """Each replica opens a gRPC port on all interfaces, and Ray has no setting for it."""
        from ray._common import tls_utils

        add_port = tls_utils.add_port_to_grpc_server
        tls_utils.add_port_to_grpc_server = lambda server, address: add_port(
            server, address.replace("[::]", "127.0.0.1")
        )

    with contextlib.ExitStack() as stack:
        # Its sockets' paths have to be short.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
        # Without this file in the home folder, Ray asks the clouds' metadata addresses where it
        # runs, even with usage statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": folder,
            "PACELINE_CACHE": str(cache_folder()),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Or else it replaces 127.0.0.1 with the address that leads to 8.8.8.8.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        stack.enter_context(mock.patch.dict(os.environ, variables))
        import ray
        from ray import serve

        # That variable is read on import, which another test may have done.
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        stack.callback(ray.shutdown)
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},  # which it would describe from metadata
            object_store_memory=80 << 20,
            include_dashboard=False,
            runtime_env={"worker_process_setup_hook": bind_to_loopback},
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        with socket.create_server(("127.0.0.1", 0)) as free:
            host, port = free.getsockname()
        serve.start(http_options={"host": host, "port": port})
        yield f"http://{host}:{port}"
