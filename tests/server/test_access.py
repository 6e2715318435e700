"""API keys, CORS and DNS rebinding."""

import asyncio
import socket

import pytest
from starlette.responses import Response

from paceline import OptionError
from paceline.options.server import ServerOptions
from paceline.server.access import AccessMiddleware, is_local, read_api_keys
from support.serving import serving

OTHER_ORIGIN = "https://pages.example"


def test_only_health_and_the_page_need_no_key(tiny, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("\ufeff# a comment\r\nfiled\r\n\r\n")
    (tmp_path / "more").write_text("another")
    with serving(tiny(), api_key="one,two", api_key_file=[keys, tmp_path / "more"]) as server:

        def status(path, **headers):
            return server.http.get(path, headers=headers).status_code

        assert {status(path) for path in ("/health", "/v1/health", "/", "/ui/page.js")} == {200}
        assert {status(path) for path in ("/props", "/v1/models", "/openapi.json", "/x")} == {401}
        for key in ("", "on", "one,two", "# a comment"):
            assert status("/props", authorization=f"Bearer {key}".strip()) == 401
        assert status("/props", authorization="Bearer two") == 200
        assert status("/props", **{"x-api-key": "filed"}) == 200
        assert status("/props", **{"x-api-key": "another"}) == 200
        assert server.http.post("/completion").json()["error"]["type"] == "authentication_error"


def test_an_empty_key_or_key_file_is_an_error(tmp_path):
    (tmp_path / "keys").write_text("# none\n")
    for options in ({"api_key": ""}, {"api_key_file": tmp_path / "keys"}):
        with pytest.raises(OptionError, match="key"):
            read_api_keys(ServerOptions.parse(options))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"origin": "http://localhost:1", "host": "localhost:1"}, 200),
        ({"origin": "http://localhost:2", "host": "localhost:1"}, 403),
        ({"origin": OTHER_ORIGIN}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"origin": "http://pages.example", "host": "pages.example"}, 403),
    ],
)
def test_pages_of_other_origins_are_refused(served, headers, status):
    response = served.http.post("/tokenize", content="{}", headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((name, 403) for name in ("rebound.example", "localhost.example:80", "notlocalhost", "[")),
        *((name, 200) for name in ("LocalHost:1", "localhost.", "app.localhost", "10.0.0.2:8")),
        *((name, 200) for name in ("[::1]:8080", "host.docker.internal", socket.gethostname())),
    ],
)
def test_a_rebound_name_is_refused_even_without_an_origin(served, host, status):
    assert served.http.get("/slots", headers={"host": host}).status_code == status


@pytest.mark.parametrize("options", [{"cors_origins": "https://proxy.example"}, {"api_key": "k"}])
def test_a_proxy_s_name_passes_if_it_is_listed_or_there_is_a_key(tiny, options):
    with serving(tiny(), loads=False, **options) as server:
        headers = {"host": "proxy.example", "x-api-key": "k"}
        assert server.http.get("/openapi.json", headers=headers).status_code == 200


@pytest.mark.parametrize(("address", "status"), [("127.0.0.1", 403), ("192.0.2.1", 200)])
def test_behind_ray_s_proxy_only_loopback_has_its_host_checked(address, status):
    async def send(message):
        statuses.append(message.get("status"))

    scope = {"type": "http", "method": "GET", "path": "/slots", "server": (address, 8000)}
    access, statuses = AccessMiddleware(Response(), ServerOptions(), []), []
    asyncio.run(access(scope | {"headers": [(b"host", b"cluster.example")]}, None, send))
    assert statuses[0] == status


def preflight(server, origin, method="POST"):
    headers = {
        "origin": origin,
        "access-control-request-method": method,
        "access-control-request-headers": "authorization",
    }
    response = server.http.options("/completion", headers=headers)
    assert response.status_code == 200
    return {
        name.removeprefix("access-control-allow-"): value
        for name, value in response.headers.items()
        if name.startswith("access-control-allow-")
    }


@pytest.mark.parametrize("listed", [f"{OTHER_ORIGIN}/", "*"])
def test_a_listed_origin_gets_cors_headers_and_still_needs_a_key(tiny, listed):
    with serving(tiny(), cors_origins=listed, api_key="k") as server:
        assert preflight(server, OTHER_ORIGIN) == {
            "origin": OTHER_ORIGIN,
            "methods": "GET, POST, DELETE, OPTIONS",
            "headers": "authorization",
            "credentials": "true",
        }
        body = {"prompt": "a", "n_predict": 1, "stream": True}
        for key, status in [("k", 200), ("wrong", 401)]:
            headers = {"origin": OTHER_ORIGIN, "x-api-key": key}
            response = server.http.post("/completion", json=body, headers=headers)
            assert response.status_code == status
            assert response.headers["access-control-allow-origin"] == OTHER_ORIGIN
            assert response.headers["access-control-allow-credentials"] == "true"


def test_cors_grants_only_what_the_options_list(tiny, served):
    assert preflight(served, OTHER_ORIGIN) == {}
    cors = {"cors_methods": "GET", "cors_headers": "x-api-key", "cors_credentials": False}
    with serving(tiny(), loads=False, cors_origins=OTHER_ORIGIN, **cors) as server:
        granted = preflight(server, OTHER_ORIGIN, "DELETE")
        assert (granted["methods"], granted.get("credentials")) == ("GET", None)
        assert "x-api-key" in granted["headers"]
        assert "authorization" not in granted["headers"]

        unlisted = "https://unlisted.example"
        assert preflight(server, unlisted) == {}
        assert server.http.get("/props", headers={"origin": unlisted}).status_code == 403


@pytest.mark.parametrize(
    ("host", "expected"),
    [("127.0.0.1", True), ("::1", True), ("a.sock", True), ("0.0.0.0", False), ("lan", False)],
)
def test_only_loopback_and_unix_sockets_are_local(host, expected):
    assert is_local(host) == expected


@pytest.mark.parametrize(("options", "warns"), [({}, True), ({"api_key": "k"}, False)])
def test_listening_beyond_loopback_without_a_key_warns(tiny, monkeypatch, caplog, options, warns):
    monkeypatch.setattr("paceline.server.access.is_local", lambda host: False)
    with serving(tiny(), loads=False, **options):
        assert ("--api-key" in caplog.text) == warns
