"""Media in messages: from Python, over HTTP and on the command line."""

import base64
import io
import json

import PIL.Image
import pytest
import soundfile
from click.testing import CliRunner

from paceline import LLM, Audio, Image, PromptError
from paceline.cli.main import cli
from support.projectors import clip, picture, write_pair
from support.scripted import outcome
from support.serving import serving
from support.terminal import Terminal

OPTIONS = {"temperature": 0, "max_tokens": 12, "logprobs": True}
FLAGS = ["--temp", "0", "-n", "12"]


def png(seed):
    PIL.Image.fromarray(picture(seed)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data)}"


def part(source):
    return {"type": "image_url", "image_url": {"url": source}}


def user_message(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_pair(folder := tmp_path_factory.mktemp("qwen2vl"), "qwen2vl")
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **OPTIONS) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, **OPTIONS) as server:
        yield server


@pytest.fixture(scope="module")
def expected(llm):
    reply = llm.chat(user_message(Image(png(0)), Image(png(1)), "the cat"))
    assert reply.text != llm.chat(user_message(Image(png(1)), Image(png(0)), "the cat")).text
    return reply


def test_a_message_is_its_template_with_the_media_in_their_places(llm, expected):
    messages = user_message(
        part(data_url(png(0))), part(encoded(png(1))), {"type": "text", "text": "the cat"}
    )
    before, between, after = llm.apply_template(messages).split("<__media__>")
    raw = llm.generate([before, Image(png(0)), between, Image(png(1)), after])
    assert outcome(llm.chat(messages)) == outcome(raw) == outcome(expected)


def test_text_cannot_inject_a_media_marker(llm):
    for marker in ("<__media__>", "<|vision_start|>"):
        alone, beside = (
            llm.chat(user_message(*media, marker)).stats for media in ([], [Image(png(0))])
        )
        assert beside.prompt_tokens - alone.prompt_tokens == 12 + 2 + 1  # cells, wrappers, a space
        assert alone.exact


def test_every_protocol_takes_images(server, expected):
    urls = [data_url(png(seed)) for seed in (0, 1)]
    chat = server.openai.chat.completions.create(
        model="m", messages=user_message(*map(part, urls), {"type": "text", "text": "the cat"})
    )
    inputs = [{"type": "input_image", "image_url": url} for url in urls]
    response = server.openai.responses.create(
        model="m", input=user_message(*inputs, {"type": "input_text", "text": "the cat"})
    )
    blocks = [
        {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": encoded(png(0))},
        },
        {"type": "image", "source": {"type": "url", "url": urls[1]}},
        {"type": "text", "text": "the cat"},
    ]
    message = server.anthropic.messages.create(
        model="m", messages=user_message(*blocks), max_tokens=12
    )
    props = server.http.get("/props").json()
    text = server.post("/apply-template", messages=user_message(*map(part, urls), "the cat"))[
        "prompt"
    ]
    text = text.replace("<__media__>", props["media_marker"])
    raw = server.post(
        "/completion",
        prompt={"prompt_string": text, "multimodal_data": [encoded(png(0)), encoded(png(1))]},
    )
    texts = (
        chat.choices[0].message.content,
        response.output_text,
        message.content[0].text,
        raw["content"],
    )
    assert set(texts) == {expected.text}
    counted = server.post("/v1/messages/count_tokens", messages=user_message(*blocks))[
        "input_tokens"
    ]
    assert (
        counted
        == raw["tokens_evaluated"]
        == chat.usage.prompt_tokens
        == expected.stats.prompt_tokens
    )
    assert props["modalities"] == {"vision": True, "audio": False, "video": False}


def test_the_model_sees_a_tools_picture(server):
    def reply(seed):
        image = {"type": "image", "source": {"type": "base64", "data": encoded(png(seed))}}
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look"}]}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
        messages = [{"role": "user", "content": "go"}, call, *user_message(result)]
        return server.post("/v1/messages", messages=messages, max_tokens=30)["content"]

    assert reply(0) == reply(0) != reply(1)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (part(data_url(png(0)[:50])), "damaged"),
        (part("file:///picture.png"), "--media-path"),
        (part(__file__), "neither base64"),
        (part(None), "must have the form"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "takes images"),
        ({"type": "input_video", "input_video": {"data": "AAAA"}}, "video is not supported"),
    ],
)
def test_bad_media_get_400(server, content, reason):
    response = server.http.post("/v1/chat/completions", json={"messages": user_message(content)})
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]


def test_a_url_gets_400_unless_urls_are_allowed(server):
    own_url = str(server.http.base_url.join("/picture.png"))
    body = {"messages": user_message(part(own_url))}
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert "--media-allow-urls" in response.json()["error"]["message"]


@pytest.mark.parametrize("media", [[encoded(png(0))] * 2, "AAAA", [1], ["AAAA"]])
def test_multimodal_data_must_fit_its_markers(server, media):
    prompt = {
        "prompt_string": server.http.get("/props").json()["media_marker"],
        "multimodal_data": media,
    }
    response = server.http.post("/completion", json={"prompt": prompt})
    assert response.status_code == 400
    assert "multimodal_data" in response.json()["error"]["message"]


def test_a_text_model_names_the_part_that_it_cannot_take(tiny):
    with LLM(tiny()) as llm, pytest.raises(PromptError, match=r"content\[1\] is an image.*mmproj"):
        llm.chat(user_message("a", Image(png(0))))


def test_audio_over_http_and_on_the_command_line(tmp_path):
    write_pair(tmp_path, "audio")
    soundfile.write(path := tmp_path / "tune.flac", clip(), 16_000)
    with LLM(tmp_path, **OPTIONS) as llm:
        expected = llm.chat(user_message(Audio(path), "a")).text
    audio = {"type": "input_audio", "input_audio": {"data": "file://tune.flac"}}
    with serving(tmp_path, media_path=tmp_path, **OPTIONS) as server:
        result = server.post("/v1/chat/completions", messages=user_message(audio, "a"))
    printed = CliRunner().invoke(
        cli, ["run", str(tmp_path), "-p", "a", "--audio", str(path), *FLAGS]
    )
    assert result["choices"][0]["message"]["content"] == printed.stdout[:-1] == expected


def test_images_on_the_command_line_and_in_a_chat(folder, expected, tmp_path):
    first, second = paths = [tmp_path / f"photo {seed}.png" for seed in (0, 1)]
    for seed, path in enumerate(paths):
        path.write_bytes(png(seed))
    command = ["run", str(folder), *FLAGS, "--image", str(first)]
    printed = CliRunner().invoke(cli, [*command, "--image", str(second), "-p", "the cat", "--json"])
    assert json.loads(printed.stdout)["text"] == expected.text
    saved = tmp_path / "chat.json"
    with Terminal(command, tmp_path) as chat:
        assert "Cannot read the image 'none'" in chat.enter("/image none")
        assert "Error" in chat.enter(f"/image {__file__}")
        chat.enter(f"/image '{second}'")
        chat.enter("the cat")
        chat.enter(f"/save {saved}")
        question, answer = json.loads(saved.read_text())["messages"]
        assert [part["type"] for part in question["content"]] == ["image_url", "image_url", "text"]
        assert answer["content"] == expected.text
        chat.enter(f"/load {saved}")
        assert f"prompt {expected.stats.prompt_tokens} tokens" in chat.enter("/retry")
