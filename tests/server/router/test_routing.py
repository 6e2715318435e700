"""The router's models, names, presets and routes."""

import gzip
import json
import os
import shutil
from datetime import datetime

import ollama
import pytest
from click.testing import CliRunner

from paceline import OptionError, pull
from paceline.cli.ps import ps
from paceline.cli.serve import serve
from support.ollama_store import add_to_ollama
from support.projectors import write_pair
from support.router import running_router

SMALL = ("-c", 512)


def test_models_come_from_arguments_a_folder_and_this_machine(folder, tiny, hub, tmp_path):
    hub.add("owner/named-GGUF", {"named-Q8_0.gguf": tiny().read_bytes()})
    hub.add("owner/other", {"other-Q8_0.gguf": tiny(seed=5).read_bytes()})
    add_to_ollama("registry.ollama.ai/library/theirs/latest", model=tiny(), system="Be brief.")
    shutil.copy(tiny(), folder / os.fsdecode(b"caf\xe9.gguf"))
    (folder / "seeing").mkdir()
    model, projector = write_pair(tmp_path, "llava")
    shutil.copy(model, folder / "seeing/model.gguf")
    shutil.copy(projector, folder / "seeing/mmproj-F16.gguf")

    with running_router("owner/named-GGUF", tiny(), "--models-dir", folder, *SMALL) as router:
        listed = {each["id"]: each for each in router.http.get("/v1/models").json()["data"]}
        others = "caf\ufffd", "seeing", "theirs:latest"
        assert list(listed) == ["owner/named-GGUF", "llama", *"abc", *others]
        assert listed["seeing"]["architecture"]["input_modalities"] == ["text", "image"]
        hub.requests.clear()
        for name in ("owner/named-GGUF:Q8_0", "NAMED", "named:latest"):
            assert router.complete(name).json()["model"] == "owner/named-GGUF"
        assert router.complete("theirs").json()["model"] == "theirs:latest"

        def count_prompt(model, **fields):
            body = {"model": model, "prompt": "the", "stream": False, "options": {"num_predict": 1}}
            return router.http.post("/api/generate", json=body | fields).json()["prompt_eval_count"]

        assert count_prompt("theirs") == count_prompt("caf\ufffd", system="Be brief.")
        assert router.http.get("/props?model=seeing").json()["modalities"]["vision"]
        assert (
            router.http.post("/api/show", json={"model": "theirs"}).json()["system"] == "Be brief."
        )

        for name in ("owner/other", str(folder / "a.gguf"), "../models/a", f"{hub.url}/x.gguf"):
            response = router.complete(name)
            assert response.status_code == 404
            assert "The models are owner/named-GGUF, llama, a," in response.text
        assert router.complete(None).status_code == router.complete(["a"]).status_code == 400
        assert hub.requests == []

        pull("owner/other")
        assert router.complete("owner/other").is_success


def test_a_server_without_any_model_says_how_to_get_one():
    with running_router() as router:
        assert router.http.get("/health").is_success
        assert router.http.get("/props").json()["role"] == "router"
        assert "paceline pull" in router.complete("a").text
        assert router.http.post("/nothing", json={"model": "a"}).status_code == 404
        assert "paceline pull" in router.http.post("/models", json={"model": "a/b"}).text
        assert "paceline rm" in router.http.delete("/models?model=a").text
        paths = router.http.get("/openapi.json").json()["paths"]
        assert {"/models/load", "/v1/chat/completions", "/api/chat"} <= paths.keys()


def test_a_preset_is_overridden_by_flags_and_overrides_every_models(folder, hub):
    text = f"""version = 1
        [*]
        c = 512 ; for all
        temp = 0.1
        top-k = 3
        [a]
        LLAMA_ARG_N_PARALLEL = 2
        top_k = 5
        min-p = 0.5
        no-slots = true
        metrics = true
        port = 1
        alias = first
        [mine]
        model = {folder}/b.gguf
        load-on-startup = true
        [absent]
        hf-repo = owner/absent
    """
    (preset := folder / "presets.ini").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    with running_router(
        "--models-dir", folder, "--models-preset", preset, "--min-p", 0.25
    ) as router:

        def settings(model):
            props = router.http.get("/props", params={"model": model}).json()
            generation = props["default_generation_settings"]
            values = map(generation["params"].get, ("temperature", "top_k", "min_p"))
            return generation["n_ctx"], props["total_slots"], props["endpoint_slots"], *values

        assert router.statuses()["mine"]["value"] != "unloaded"
        assert settings("first") == (512, 2, False, 0.1, 5, 0.25)
        assert settings("mine") == (512, 4, True, 0.1, 3, 0.25)
        assert "not cached" in router.complete("absent").text
        assert hub.requests == []

        preset.write_text(text.replace("top_k = 5", "top_k = 6"))
        router.http.get("/models?reload=1").raise_for_status()
        assert settings("a")[4] == 6
        assert router.log.count("Loading mine.") == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a]\nnonsense", "Line 2 of .* should be KEY = VALUE"),
        ("[a]\nctx = 1", r"In \[a\] of .*no flag --ctx"),
        ("[*]\nc = many", r"In \[\*\] of .*ctx_size"),
        ("[a]\njinja = perhaps", "jinja should be true or false"),
        ("[*]\napi-key = k", "give --api-key on the command line"),
        ("[a]\nstop-timeout = soon", "stop-timeout should be a number"),
    ],
)
def test_a_mistake_in_a_preset_is_named_at_the_start(tmp_path, text, message):
    (preset := tmp_path / "presets.ini").write_text(text)
    with pytest.raises(OptionError, match=message):
        serve.main(["--port", "0", "--models-preset", str(preset)], standalone_mode=False)


def test_without_autoload_only_a_request_to_load_does_so(folder):
    flags = ("--no-models-autoload", "--api-prefix", "/llm", *SMALL)
    with running_router("--models-dir", folder, *flags) as router:
        with router.http.stream("GET", "/models/sse") as events:
            assert router.complete("a").status_code == 400
            assert router.http.post("/models/load", json={"model": "a"}).json() == {"success": True}
            assert router.complete("a").is_success
            assert router.http.post("/models/unload", json={"model": "a"}).is_success
            lines = (line for line in events.iter_lines() if line.startswith("data:"))
            statuses = [json.loads(next(lines)[5:])["data"]["status"] for _ in range(3)]
        assert statuses == ["loading", "loaded", "unloaded"]
        assert router.http.get("/props?model=b&autoload=true").is_success
        assert router.loaded() == ["b"]


def test_keys_origins_limits_and_metrics_work_through_the_router(folder):
    flags = ("--api-key", "one,two", "--metrics", "--cors-origins", "http://app.test", *SMALL)
    with running_router("--models-dir", folder, *flags, "-np", 1, "--max-queue", 0) as router:
        assert router.complete("a").status_code == router.http.get("/api/tags").status_code == 401
        assert not router.children()

        def cached_tokens(key):
            router.http.headers["authorization"] = f"Bearer {key}"
            return router.complete("a", prompt=[9] * 50).json()["timings"]["cache_n"]

        assert [cached_tokens(key) for key in ("one", "one", "two")] == [0, 49, 0]
        body = json.dumps({"model": "b", "content": "the"}).encode()
        headers = {"content-encoding": "gzip", "origin": "http://app.test"}
        response = router.http.post("/tokenize", content=gzip.compress(body), headers=headers)
        assert response.json()["tokens"]
        assert response.headers.get_list("access-control-allow-origin") == ["http://app.test"]
        other_site = {"origin": "http://other.test"}
        assert router.http.post("/tokenize", content=body, headers=other_site).status_code == 403
        assert router.http.post("/tokenize", content=b"{").status_code == 400
        assert router.http.post("/tokenize", content=b" " * (33 << 20)).status_code == 413
        assert router.complete("a", prompt=["the", "the"]).status_code == 400  # beyond the queue

        metrics = router.http.get("/metrics").text
        assert 'llamacpp:tokens_predicted_total{model="a"} 12.0' in metrics
        assert 'llamacpp:tokens_predicted_total{model="b"} 0.0' in metrics
        assert "llamacpp:tokens_predicted_total 12.0" in router.http.get("/metrics?model=a").text

        assert "needs a valid --api-key" in CliRunner().invoke(ps, ["--url", router.url]).output
        table = CliRunner().invoke(ps, ["--url", router.url, "--api-key", "one"]).output
        assert [row.split()[0] for row in table.splitlines()] == ["NAME", "a", "b"]
        assert table.splitlines()[1].split()[3:] == ["cpu", "512", "never"]
    assert "No server answers" in CliRunner().invoke(ps, ["--url", router.url]).output


def test_ollamas_client_lists_shows_and_chats(folder):
    with running_router("--models-dir", folder, *SMALL) as router:
        client = ollama.Client(router.url, trust_env=False)
        assert [model.model for model in client.list().models] == [*"abc"]
        assert client.show("b").modelinfo["llama.context_length"] == 2**17
        assert client.ps().models == []
        options = {"num_predict": 5, "ignore_eos": True}
        *_, last = client.generate("b:latest", "the", options=options, stream=True, keep_alive="1h")
        assert (last.model, last.eval_count) == ("b:latest", 5)
        [running] = client.ps().models
        left = running.expires_at - datetime.fromisoformat(last.created_at)
        assert 3590 < left.total_seconds() < 3660
        with pytest.raises(ollama.ResponseError, match=r"was not found.*a, b, c") as error:
            client.chat("d", [{"role": "user", "content": "the"}])
        assert error.value.status_code == 404
