"""A server on a free port of the loopback interface, and clients for it."""

import contextlib
import json
import time

import anthropic
import httpx2
import openai

from paceline.api.kinds import open_runtime
from paceline.options import LoadOptions, RequestOptions
from paceline.options.server import ServerOptions
from paceline.server.listening import Server


class Running:
    def __init__(self, server):
        self.server, self.url = server, server.urls[0]
        self.http = httpx2.Client(base_url=self.url, timeout=60, trust_env=False)
        settings = {"api_key": "any", "max_retries": 0, "timeout": 60}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **settings)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **settings)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        response = self.http.post(path, json={**body, "stream": True})
        assert response.status_code == 200, response.text
        lines = response.content.decode().splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def busy_slots(self):
        return sum(slot["is_processing"] for slot in self.http.get("/slots").json())


@contextlib.contextmanager
def serving(model, *, drafters=(), loads=True, **options):
    def pick(kind):
        return kind.parse({key: options.pop(key) for key in kind.keywords().keys() & options})

    options |= {"model": model, "port": 0}
    load, server_options, defaults = pick(LoadOptions), pick(ServerOptions), pick(RequestOptions)
    assert not options
    server = Server(server_options, lambda: open_runtime(load, defaults, drafters))
    with contextlib.closing(server):
        if loads:
            server.service.load()
        running = Running(server)
        with running.http, running.openai, running.anthropic:
            yield running


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result
