"""A process for each model: making room, dying, and ending with the router."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from paceline import LLM, fit
from paceline.native.host import available_memory
from support.router import running_router
from support.serving import eventually

SMALL = ("-c", 512)
CHAT = {"messages": [{"role": "user", "content": "the"}]}


def last_event(response):
    *_, last = (line for line in response.iter_lines() if line.startswith(("data: {", "{")))
    return json.loads(last.removeprefix("data: "))


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_two_clients_alternate_between_three_models_with_room_for_two(folder):
    expected = {}
    for name in "abc":
        with LLM(folder / f"{name}.gguf", ctx_size=512) as llm:
            expected[name] = llm.generate("the", max_tokens=24, seed=1, ignore_eos=True).text
    assert len(set(expected.values())) == 3

    with running_router("--models-dir", folder, "--models-max", 2, *SMALL) as router:

        def alternate(names):
            for name in names:
                reply = router.complete(name, n_predict=24, seed=1).raise_for_status().json()
                assert (reply["model"], reply["content"]) == (name, expected[name])
                assert len(router.loaded()) <= 2

        assert router.loaded() == []
        with ThreadPoolExecutor() as clients:
            list(clients.map(alternate, ["abcabc", "cabbca"]))
        assert "Unloading" in router.log


def test_the_least_recently_used_idle_model_leaves_and_a_busy_one_stays(folder):
    with running_router("--models-dir", folder, "--models-max", 2, "-c", 0) as router:
        for name in "abac":
            router.complete(name).raise_for_status()
        assert router.loaded() == ["a", "c"]
        router.http.get("/props?model=a").raise_for_status()  # which is no use of it
        with router.stream_forever("a") as stream:
            lines = stream.iter_lines()
            router.complete("c").raise_for_status()
            router.complete("b").raise_for_status()
            assert router.loaded() == ["a", "b"]
            assert "content" in next(lines)


def test_a_model_waits_for_a_busy_one_and_is_not_overtaken(folder):
    def unanswered(request):
        """The busy model takes new requests until the other one's file has been checked."""
        return request if wait([request], timeout=2).not_done else None

    with (
        running_router("--models-dir", folder, "--models-max", 1, "-c", 0) as router,
        ThreadPoolExecutor() as clients,
    ):
        with router.stream_forever("a"):
            waiting = clients.submit(router.complete, "b")
            eventually(lambda: router.statuses()["b"]["value"] == "loading")
            later = eventually(lambda: unanswered(clients.submit(router.complete, "a")))
            assert not waiting.done()
        assert waiting.result().is_success and later.result().is_success
        assert router.log.count("Loading a.") == 2


def test_a_model_leaves_when_memory_requires_even_if_its_cache_is_still_empty(folder, tiny):
    """Each context would fill 0.6 of the free memory, but takes none until it is used."""
    path = tiny(layers=32, context_length=2**30)
    per_token = fit(path, ctx_size=2**16).devices[0].context_bytes / 2**16
    for name in "de":
        (folder / f"{name}.gguf").symlink_to(path)
    large = int(0.6 * available_memory() / per_token)
    (preset := folder / "presets.ini").write_text(
        f"[*]\nc = 512\nnp = 1\nub = 8\nspec-type = none\n[d]\nc = {large}\n[e]\nc = {large}"
    )
    with running_router("--models-dir", folder, "--models-preset", preset) as router:
        for name in "da":
            router.http.post("/models/load", json={"model": name}).raise_for_status()
        assert router.loaded() == ["a", "d"]
        router.http.post("/models/load", json={"model": "e"}).raise_for_status()
        assert router.loaded() == ["a", "e"]


def test_conversations_and_stored_responses_outlive_a_models_process(folder, tmp_path):
    flags = ("--models-max", 1, "--prompt-cache-dir", tmp_path / "caches", "-n", 4, *SMALL)
    with running_router("--models-dir", folder, *flags) as router:
        prompt = list(range(300, 200, -1))
        router.complete("a", prompt=prompt).raise_for_status()
        first = router.http.post("/v1/responses", json={"model": "a", "input": "the"}).json()
        assert router.http.get(f"/v1/responses/{first['id']}").json() == first
        router.complete("b").raise_for_status()
        assert router.http.get(f"/v1/responses/{first['id']}").status_code == 404
        assert router.complete("a", prompt=prompt).json()["timings"]["cache_n"] == len(prompt) - 1
        again = {"model": "a", "input": "the", "previous_response_id": first["id"]}
        assert router.http.post("/v1/responses", json=again).is_success


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/completion", {}),
        ("/v1/messages", CHAT | {"max_tokens": 10**5, "extra_params": {"ignore_eos": True}}),
        ("/api/chat", CHAT | {"options": {"ignore_eos": True}}),
    ],
)
def test_a_killed_model_fails_only_its_own_requests_and_comes_back(folder, path, fields):
    with running_router("--models-dir", folder, "-c", 0) as router, ThreadPoolExecutor() as clients:
        with router.stream_forever("a", path, **fields) as stream:
            [victim] = router.children()
            whole = clients.submit(router.complete, "a", n_predict=-1)
            eventually(lambda: router.busy_slots("a") == 2)
            router.complete("b").raise_for_status()
            victim.kill()
            assert "process of a has ended" in str(last_event(stream)["error"])
        assert whole.result().status_code == 503
        failed = {"value": "unloaded", "failed": True, "exit_code": -signal.SIGKILL}
        eventually(lambda: router.statuses()["a"] == failed)
        assert router.complete("b").is_success and router.complete("a").is_success
        assert router.statuses()["a"] == {"value": "loaded"}
        assert router.log.count("Loading b.") == 1


def test_a_model_that_cannot_be_loaded_says_why_and_harms_no_other(folder):
    (folder / "c.gguf").write_bytes((folder / "c.gguf").read_bytes()[:-999])
    with running_router("--models-dir", folder, "--models-max", 1, *SMALL) as router:
        router.complete("a").raise_for_status()
        response = router.complete("c")
        assert (response.status_code, "is truncated" in response.text) == (500, True)
        assert router.statuses()["c"]["failed"]
        assert router.loaded() == ["a"]
        assert [each["name"] for each in router.http.get("/api/tags").json()["models"]] == [*"ab"]


def test_a_terminated_model_with_many_stored_responses_is_replaced(folder):
    with running_router("--models-dir", folder, "-n", 1, "-c", 0) as router:
        for index in range(3):  # which is more than a pipe holds
            body = {"model": "a", "input": "the", "metadata": {"note": str(index) * 50_000}}
            item = {"role": "user", "content": "the", "note": str(index) * 50_000}
            router.http.post("/v1/responses", json=body | {"input": [item]}).raise_for_status()
        [child] = router.children()
        child.terminate()
        eventually(lambda: has_ended(child))
        assert router.complete("a").is_success


def test_a_model_that_is_finishing_before_it_unloads_holds_up_no_other(folder):
    with running_router("--models-dir", folder, "-c", 0) as router, ThreadPoolExecutor() as clients:
        with router.stream_forever("a"):
            unloading = clients.submit(router.http.post, "/models/unload", json={"model": "a"})
            eventually(lambda: router.http.get("/api/ps").json()["models"][0]["expires_at"] < "23")
            later = clients.submit(router.complete, "a")
            assert router.complete("b").is_success and router.complete("c").is_success
            assert not unloading.done() and not later.done()
        assert unloading.result().is_success and later.result().is_success


def test_no_process_or_socket_outlives_a_killed_router(folder):
    with running_router("--models-dir", folder, "-c", 0) as router:
        router.complete("b").raise_for_status()
        with router.stream_forever("a"):
            children = router.children()
            sockets = {
                folder.joinpath(each.laddr)
                for child in children
                for each in child.net_connections("unix")
                if each.laddr
            }
            assert len(children) == len(sockets) == 2
            assert all(each.parent.stat().st_mode & 0o077 == 0 for each in sockets)
            router.process.kill()
        eventually(lambda: all(map(has_ended, children)))
        assert not any(each.parent.exists() for each in sockets)


@pytest.mark.parametrize(("seconds", "tokens"), [(60, 1500), (0, 100_000)])
def test_sigterm_lets_replies_end_for_as_long_as_allowed(folder, seconds, tokens):
    with running_router("--models-dir", folder, "-c", 0, "--drain-seconds", seconds) as router:
        with (
            router.http.stream("GET", "/models/sse"),
            router.stream_forever("a", n_predict=tokens) as stream,
        ):
            children = router.children()
            router.process.terminate()
            last = last_event(stream)
            assert router.process.wait(30) == 0
        assert last["tokens_predicted"] == tokens if seconds else last["error"]["code"] == 503
        assert all(map(has_ended, children))


def test_closing_a_connection_cancels_its_request(folder):
    with running_router("--models-dir", folder, "-c", 0) as router:
        with router.stream_forever("a"):
            assert router.busy_slots("a")
        eventually(lambda: not router.busy_slots("a"))


def test_keep_alive_and_the_idle_time_end_a_process(folder):
    with running_router("--models-dir", folder, "--sleep-idle-seconds", 0.2, *SMALL) as router:

        def generate(**fields):
            return router.http.post("/api/generate", json={"model": "a", **fields}).json()

        assert generate(keep_alive=-1)["done_reason"] == "load"
        router.complete("b").raise_for_status()
        eventually(lambda: router.loaded() == ["a"])
        assert generate(keep_alive="0s")["done_reason"] == "unload"
        eventually(lambda: not router.children())
        assert generate(keep_alive=0)["done_reason"] == "unload"
        assert router.log.count("Loading a.") == 1
        assert generate(keep_alive=0, prompt="the", stream=False, options={"num_predict": 2})[
            "done"
        ]
        eventually(lambda: not router.children())
