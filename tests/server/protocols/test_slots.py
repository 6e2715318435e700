"""Saving and restoring slots and cache keys over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline import list_conversations
from support.kv_cache import text
from support.serving import eventually, serving


@pytest.fixture
def server(tiny, tmp_path):
    (tmp_path / "slots").mkdir()
    folders = {"slot_save_path": tmp_path / "slots", "prompt_cache_dir": tmp_path / "chats"}
    with serving(tiny("qwen35", context_length=2**17), max_tokens=3, **folders) as server:
        yield server


def cached(server, prompt, **fields):
    return server.post("/completion", prompt=prompt, **fields)["timings"]["cache_n"]


def test_a_slot_is_saved_erased_and_restored(server, tmp_path):
    assert cached(server, text(99), id_slot=1) == 0
    saved = server.post("/slots/1?action=save", filename="a b.bin")
    size = (tmp_path / "slots/a b.bin").stat().st_size
    assert saved.pop("timings").keys() == {"save_ms"}
    assert saved == {"id_slot": 1, "filename": "a b.bin", "n_saved": 101, "n_written": size}
    assert server.http.post("/slots/1?action=erase").json() == {"id_slot": 1, "n_erased": 101}

    restored = server.post("/slots/0?action=restore", filename="a b.bin")
    assert restored.pop("timings").keys() == {"restore_ms"}
    assert restored == {"id_slot": 0, "filename": "a b.bin", "n_restored": 101, "n_read": size}
    assert cached(server, text(99)) == 98


def test_bad_slot_requests_get_400_and_write_nothing(server, tmp_path):
    (tmp_path / "slots/junk").write_text("junk")
    (tmp_path / "slots/link").symlink_to(tmp_path / "out")
    names = ["../out", str(tmp_path / "out"), "..", "a\\b", "a\0", "", "x" * 256, "link", 5]
    for path, name, reason in [
        *(("/slots/0?action=save", name, "filename") for name in names),
        ("/slots/0?action=restore", "junk", "not one of Paceline's"),
        ("/slots/0?action=restore", "none", "No such file"),
        ("/slots/4?action=save", "a", "slot"),
        ("/slots/x?action=save", "a", "slot"),
        ("/slots/0?action=burn", "a", "action"),
        ("/cache?action=save", "a", "cache_key"),
    ]:
        response = server.http.post(path, json={"filename": name})
        assert response.status_code == 400, (path, name)
        assert reason in response.json()["error"]["message"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["chats", "junk", "link", "slots"]


def test_slot_files_need_their_flag(served):
    response = served.http.post("/slots/0?action=erase")
    assert response.status_code == 501
    assert "--slot-save-path" in response.text


def test_a_cache_key_works_in_every_protocol(server, tmp_path):
    messages = [{"role": "user", "content": "hello"}]
    server.post("/completion", prompt="hello", cache_key="native")
    server.post("/v1/chat/completions", messages=messages, cache_key="chat")
    server.post("/v1/responses", input="hello", cache_key="responses")
    server.post("/v1/messages", messages=messages, max_tokens=3, cacheKey="messages")
    keys = {"native", "chat", "responses", "messages"}
    for key in keys:
        assert server.post("/cache?action=save", cache_key=key)["n_saved"] > 3
    assert server.post("/cache?action=discard", cache_key="chat")["discarded"]
    assert {each.key for each in list_conversations(tmp_path / "chats")} == keys - {"chat"}
    assert server.http.post("/cache?action=save", json={"cache_key": "chat"}).status_code == 400


def test_commands_that_wait_for_a_slot_block_no_request(server, monkeypatch):
    # A tiny model can outrun the event loop, and a request that is paused for that loses its slot.
    monkeypatch.setattr("paceline.server.tenant.MAX_BACKLOG_TOKENS", 2**30)
    with ThreadPoolExecutor(24) as pool:
        with server.send(id_slot=0, n_predict=-1):
            eventually(server.busy_slots)
            waiting = [pool.submit(server.post, "/slots/0?action=erase") for _ in range(24)]
            for seed in range(5):
                assert cached(server, text(9, seed)) <= 1
            assert not any(each.done() for each in waiting)
        assert sum(each.result()["n_erased"] > 0 for each in waiting) == 1


def test_a_context_shift_is_reported(tiny):
    with serving(tiny(), ctx_size=64, context_shift=True, temperature=0) as server:
        result = server.post("/completion", prompt=text(30), n_predict=99, n_keep=4, n_discard=20)
    assert (result["tokens_predicted"], result["truncated"]) == (99, True)
    assert "KV shifting" in result["paceline"]["inexact_reason"]
