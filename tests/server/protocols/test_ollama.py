"""Ollama's API on a server of one model, through Ollama's own client."""

import io
import json
import math

import numpy as np
import ollama
import PIL.Image
import pytest

from paceline.server.protocols.ollama.bodies import parse_keep_alive
from support.ollama_store import add_to_ollama
from support.projectors import picture, write_pair
from support.serving import eventually, serving

HELLO = [{"role": "user", "content": "Hello"}]
CALL = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def client_of(server):
    return ollama.Client(server.url, trust_env=False)


def add(a: int) -> int:
    """Add one."""


def test_a_stream_adds_up_to_the_reply_that_openais_protocol_gives(real):
    client, options = client_of(real), {"num_predict": 20, "temperature": 0.9, "seed": 3}
    whole = client.chat("any", HELLO, options=options | {"num_ctx": 4096, "use_mmap": False})
    *pieces, last = client.chat("any", HELLO, options=options, stream=True, logprobs=True)
    expected = real.post("/v1/chat/completions", messages=HELLO, max_tokens=20, **options)
    text = expected["choices"][0]["message"]["content"]
    assert "".join(each.message.content for each in pieces) == whole.message.content == text
    assert client.generate("any", "Hello", options=options).response == text
    assert [each.done for each in pieces] == [False] * len(pieces)
    assert (last.done, last.model, last.message.content) == (True, "any", "")
    assert last.prompt_eval_count == expected["usage"]["prompt_tokens"]
    assert sum(len(each.logprobs) for each in pieces) == last.eval_count
    assert last.total_duration >= last.eval_duration > 0


def test_a_request_streams_json_lines_unless_it_says_otherwise(served):
    body = {"prompt": "the", "raw": True, "options": {"num_predict": 30, "ignore_eos": True}}
    response = served.http.post("/api/generate", json=body)
    assert response.headers["content-type"] == "application/x-ndjson"
    *pieces, last = map(json.loads, response.text.splitlines())
    expected = served.post("/completion", prompt="the", n_predict=30, ignore_eos=True)
    assert "".join(each["response"] for each in pieces) == expected["content"]
    assert (last["done_reason"], last["model"]) == ("length", "a")
    assert last["timings"]["draft_n_accepted"]


def test_format_constrains_the_reply(real):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    client = client_of(real)
    assert type(json.loads(client.generate("x", "Is it?", format=schema).response)["ok"]) is bool
    reply = client.generate("x", "Hello", format="json", options={"num_predict": 2})
    assert reply.response.startswith("{")


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_tool_calls_have_fields_of_their_own(qwen, say, stream):
    say(f"Hmm.\n</think>\n\n{CALL}")
    result = client_of(qwen).chat("x", HELLO, tools=[add], think=True, stream=stream)
    messages = [each.message for each in (result if stream else [result])]
    assert "".join(each.thinking or "" for each in messages).strip() == "Hmm."
    [call] = [call for each in messages for call in each.tool_calls or ()]
    assert (call.function.name, call.function.arguments) == ("add", {"a": 1})


def test_a_history_of_calls_and_think_reach_the_template(qwen, say):
    say("Two.")
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    history = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    result = {"role": "tool", "content": "2"}
    reply = client_of(qwen).chat("x", [*history, result | {"tool_name": "add"}], think=False)
    assert (reply.message.content, reply.message.thinking) == ("Two.", None)
    counted = qwen.post(
        "/v1/chat/completions/input_tokens", messages=[*history, result], reasoning="off"
    )
    assert reply.prompt_eval_count == counted["input_tokens"]
    assert client_of(qwen).show("x").capabilities == ["completion", "tools", "thinking"]


def test_images_reach_the_projector(tmp_path):
    model, projector = write_pair(tmp_path, "llava")
    PIL.Image.fromarray(np.asarray(picture())).save(png := io.BytesIO(), "PNG")
    with serving(model, mmproj=projector, max_tokens=2) as server:
        client, images = client_of(server), [png.getvalue()]
        seen = client.chat("x", [HELLO[0] | {"images": images}]).prompt_eval_count
        assert seen == client.generate("x", "Hello", images=images).prompt_eval_count
        assert seen > client.chat("x", HELLO).prompt_eval_count
        assert "vision" in client.show("x").capabilities


def test_embeddings_are_truncated_by_default_only_where_that_is_asked():
    long = "word " * 999
    with serving(MINILM) as server:
        client = client_of(server)
        rows = client.embed("x", ["a cat", long]).embeddings
        assert rows[0] == server.post("/v1/embeddings", input="a cat")["data"][0]["embedding"]
        raw = np.array(client.embeddings("x", "a cat").embedding)
        np.testing.assert_allclose(raw / np.linalg.norm(raw), rows[0], atol=1e-6)
        assert len(client.embed("x", "a cat", dimensions=8).embeddings[0]) == 8
        with pytest.raises(ollama.ResponseError, match="truncate"):
            client.embed("x", long, truncate=False)
        assert server.http.post("/v1/embeddings", json={"input": long}).status_code == 400
        assert client.show("x").capabilities == ["embedding"]
        assert [model.model for model in client.list().models] == [MINILM]
        assert server.http.get("/v1/models").json()["data"][0]["id"] == MINILM
    with serving(MINILM, truncate=True) as server:
        assert server.post("/v1/embeddings", input=long)["data"][0]["embedding"] == rows[1]
        refused = server.http.post("/v1/embeddings", json={"input": long, "truncate": False})
        assert refused.status_code == 400


def test_keep_alive_unloads_and_an_empty_request_loads(tiny):
    with serving(tiny(), max_tokens=2) as server:
        client = client_of(server)
        assert client.ps().models[0].expires_at.year > 2200
        assert client.generate("x", keep_alive=0).done_reason == "unload"
        assert client.ps().models == []
        assert client.chat("x", keep_alive="1h").done_reason == "load"
        assert client.ps().models[0].context_length == 2048
        assert client.chat("x", HELLO, keep_alive="10ms").eval_count == 2
        eventually(lambda: not client.ps().models)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("1h30m", 5400), ("1.5s", 1.5), ("250ms", 0.25), ("0", 0), (7, 7), ("-1m", math.inf)],
)
def test_durations_are_read_as_go_writes_them(value, seconds):
    assert parse_keep_alive(value) == seconds


@pytest.mark.usefixtures("hub")
def test_a_modelfiles_system_and_parameters_are_the_defaults(tiny):
    settings = {"system": "the cat " * 9, "params": '{"num_predict": 3, "ignore_eos": true}'}
    add_to_ollama("registry.ollama.ai/library/base/latest", model=tiny())
    add_to_ollama("registry.ollama.ai/library/mine/latest", model=tiny(), **settings)
    with serving("mine") as server:
        client = client_of(server)
        reply = client.chat("mine", HELLO)
        own = client.generate("mine", "Hello", system="the", options={"num_predict": 5})
        assert (reply.eval_count, own.eval_count) == (3, 5)
        assert reply.prompt_eval_count > own.prompt_eval_count


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("POST /api/chat", {"messages": HELLO, "keep_alive": "soon"}, 400, "keep_alive"),
        ("POST /api/chat", {"messages": HELLO, "options": {"top_k": "a"}}, 400, "top_k"),
        ("POST /api/chat", {"messages": HELLO, "format": "yaml"}, 400, "format"),
        ("POST /api/generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "template"),
        ("POST /api/generate", {"prompt": "a", "context": [1]}, 400, "/api/chat"),
        ("POST /api/generate", {"prompt": "the " * 9999}, 400, "too long"),
        ("POST /api/embed", {"input": "a"}, 501, "--embeddings"),
        ("POST /api/pull", {"model": "qwen3"}, 501, "paceline pull"),
        ("DELETE /api/delete", {"model": "qwen3"}, 501, "paceline rm"),
        ("POST /api/create", {}, 501, "paceline convert"),
    ],
)
def test_an_error_is_one_sentence_that_says_what_to_do(served, route, body, status, message):
    response = served.http.request(*route.split(), json=body)
    assert response.status_code == status
    assert message in response.json()["error"]
