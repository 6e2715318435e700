"""Runs a server on a free port of the loopback interface, with clients for it."""

import contextlib
import json
import socket
import time

import anthropic
import httpx2
import openai

from paceline.options import LoadOptions, RequestOptions
from paceline.options.server import ServerOptions
from paceline.runtime.factory import open_runtime
from paceline.server.listening import serve_model


class ServerClient:
    """HTTP, OpenAI and Anthropic clients for a running server, all with the same API key."""

    def __init__(self, server, key=None):
        self.server, self.url, self._key = server, server.urls[0], key
        headers = {"x-api-key": key} if key else {}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)
        settings = {"api_key": key or "any", "max_retries": 0, "timeout": 60}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **settings)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **settings)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for client in (self.http, self.openai, self.anthropic):
            client.close()

    def with_key(self, key):
        return ServerClient(self.server, key)

    @property
    def request_groups(self):
        """The generation requests of all API keys that the server is working on."""
        tenants = list(self.server._server.config.app.state.tenants.values())
        return [group for tenant in tenants for group in list(tenant.request_groups)]

    def connect(self):
        """Open a raw connection, whose small receive buffer fills quickly if it is not read."""
        connection = socket.socket()
        connection.settimeout(60)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect((self.http.base_url.host, self.http.base_url.port))
        return connection

    def send(self, path="/completion", **body):
        """Send a request, endless by default, and return the connection without reading from it."""
        data = json.dumps({"prompt": "the", "ignore_eos": True, **body}).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {self._key}\r\n"
        connection = self.connect()
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def post(self, path, **body):
        """Post a JSON body that must succeed, and return the parsed response."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        """Post a JSON body with `stream` set, and return the parsed events."""
        response = self.http.post(path, json={**body, "stream": True})
        assert response.status_code == 200, response.text
        lines = response.content.decode().splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def busy_slots(self):
        return sum(slot["is_processing"] for slot in self.http.get("/slots").json())


@contextlib.contextmanager
def serving(model, *, drafters=(), loads=True, **options):
    """Serve a model with any load, server and request options, and yield a `ServerClient`."""

    def pick(kind):
        return kind.parse({key: options.pop(key) for key in kind.keywords().keys() & options})

    options |= {"model": model, "port": 0}
    load, server_options, defaults = pick(LoadOptions), pick(ServerOptions), pick(RequestOptions)
    assert not options
    server = serve_model(server_options, lambda: open_runtime(load, defaults, drafters))
    with contextlib.closing(server):
        if loads:
            server.service.load()
        with ServerClient(server) as client:
            yield client


def eventually(condition):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result
