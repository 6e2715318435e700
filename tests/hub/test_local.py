"""The models on this machine: other programs' files, short names, `show` and `rm`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from paceline import LLM, ModelError, ModelNotFoundError, list_models, pull
from paceline.cli.main import cli
from paceline.hub import resolve_model, resolve_projector
from support.checkpoints import write_checkpoint
from support.ollama_store import add_to_ollama
from support.projectors import write_pair

pytestmark = pytest.mark.usefixtures("hub")

LIBRARY = "registry.ollama.ai/library"


def command(*arguments):
    result = CliRunner().invoke(cli, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def place(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(source, target))


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_ollamas_models_run_in_place_with_their_projectors(tiny, tmp_path, caches, hub):
    model, projector = write_pair(tmp_path, "llava")
    blobs = add_to_ollama(f"{LIBRARY}/llava/7b", model=model, projector=projector)
    add_to_ollama("registry.ollama.ai/someone/tuned/latest", model=tiny())
    add_to_ollama("hf.co/owner/repo-GGUF/Q4_K_M", model=tiny())
    (caches / f"ollama/manifests/{LIBRARY}/llava/broken").write_text("{")
    before = snapshot(caches / "ollama")
    names = ["hf.co/owner/repo-GGUF:Q4_K_M", "llava:7b", "someone/tuned:latest"]
    assert [(each["name"], each["origin"]) for each in command("list")] == [
        (name, "ollama") for name in names
    ]
    with LLM("llava:7b") as llm:
        assert (llm.info.path, llm.info.modalities) == (blobs["model"], ("text", "image"))
    for name in (*names, "someone/tuned", "tuned", "LLaVA"):
        assert resolve_model(name).parent == blobs["model"].parent
    assert snapshot(caches / "ollama") == before
    assert hub.requests == []


@pytest.mark.parametrize(
    "changes",
    [
        {"metadata": {"general.architecture": "gptoss"}},
        {"tensors": {"v.blk.0.attn_q.weight": np.zeros((64, 64), np.float32)}},
    ],
)
def test_a_file_for_ollamas_own_engine_is_named_as_such(tiny, changes):
    add_to_ollama(f"{LIBRARY}/theirs/latest", model=tiny(**changes))
    with pytest.raises(ModelError, match="Only Ollama's own engine"):
        LLM("theirs")


def test_an_ollama_model_that_is_not_one_gguf_file_is_explained(tiny):
    add_to_ollama(f"{LIBRARY}/mlx/latest", tensor="weights")
    add_to_ollama(f"{LIBRARY}/adapted/latest", model=tiny(), adapter="lora")
    assert list_models() == []
    with pytest.raises(ModelError, match="Only Ollama's own engine"):
        resolve_model("mlx")
    with pytest.raises(ModelError, match=r"has an adapter; name .* --lora"):
        resolve_model("adapted")


def test_lm_studios_and_llama_cpps_folders_are_found(tiny, caches, hub):
    repo = caches / "home/.lmstudio/models/community/Seeing-GGUF"
    theirs = place(tiny(), repo / "Seeing-Q4_K_M.gguf")
    projector = place(tiny(), repo / "mmproj-Seeing-F16.gguf")
    older = place(tiny(), caches / "hub/owner_Older-GGUF_Older-Q8_0.gguf")
    assert [(each.name, each.origin) for each in list_models()] == [
        ("community/Seeing-GGUF:Q4_K_M", "lmstudio"),
        ("Older-Q8_0", "llama.cpp"),
    ]
    for name in ("community/Seeing-GGUF:Q4_K_M", "community/Seeing-GGUF", "seeing"):
        assert (resolve_model(name), resolve_projector(name)) == (theirs, projector)
    assert (resolve_model("older"), resolve_projector("older")) == (older, None)
    assert hub.requests == []


def test_a_short_name_must_mean_exactly_one_model(tiny, hub):
    hub.add("owner/Big-Chat-GGUF", {"Big-Chat-Q8_0.gguf": tiny().read_bytes()})
    path = pull("owner/Big-Chat-GGUF")
    for name in ("big-chat", "Big-Chat:Q8_0", "big-chat-q8_0", "big"):
        assert resolve_model(name) == path
    for tag in ("8b", "14b"):
        add_to_ollama(f"{LIBRARY}/big-coder/{tag}", model=tiny())
    for name in ("big", "big-coder"):
        with pytest.raises(ModelNotFoundError, match=r"several models.*big-coder:14b"):
            resolve_model(name)
    with pytest.raises(ModelNotFoundError, match="lists no such model"):
        resolve_model("bi")


def test_show_describes_a_model_and_downloads_none(tiny, hub):
    path = tiny("qwen35", mtp=1, weight_type="Q8_0", context_length=4096)
    facts = command("show", path)
    expected = {"architecture": "qwen35", "context": 4096, "head": "draft-mtp", "exact": True}
    assert facts.items() >= (expected | {"template": True, "tools": False}).items()
    assert facts["size_bytes"] == path.stat().st_size > facts["bytes_by_type"]["Q8_0"]
    assert not command("show", path, "--kernels", "stock")["exact"]
    assert "4,096 tokens" in CliRunner().invoke(cli, ["show", str(path)]).stdout
    hub.add("owner/repo", {"repo-Q8_0.gguf": path.read_bytes()})
    with pytest.raises(ModelNotFoundError, match="paceline pull"):
        command("show", "owner/repo")
    assert hub.requests == []


def test_rm_deletes_a_repositorys_other_files_with_its_last_model(tiny, hub, caches):
    files = ("m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf")
    hub.add("owner/m", {name: tiny(seed=seed).read_bytes() for seed, name in enumerate(files)})
    pull("owner/m:Q4_K_M")
    kept = pull("owner/m:Q8_0")
    with pytest.raises(ModelNotFoundError, match="several models"):
        command("rm", "owner/m")
    [removal] = command("rm", "m:Q4_K_M")
    assert removal["freed_bytes"] == tiny().stat().st_size
    assert [each.path for each in list_models()] == [kept]
    assert resolve_projector("owner/m:Q8_0", offline=True)
    assert len(command("rm", "owner/m")[0]["paths"]) == 2
    assert list(caches.rglob("*.gguf")) == list(caches.glob("hub/*/blobs/*")) == []
    assert pull("owner/m:Q8_0").is_file()


def test_rm_deletes_what_was_converted_or_fetched_but_no_source(tiny, hub, caches, tmp_path):
    write_checkpoint(tmp_path / "mine")
    hub.add_folder("owner/weights", tmp_path / "mine")
    hub.plain_files["x.gguf"] = tiny().read_bytes()
    for name in (tmp_path / "mine", "owner/weights", f"{hub.url}/files/x.gguf"):
        pull(name)
    before = snapshot(tmp_path / "mine")
    assert len(command("rm", *(each.name for each in list_models()))) == 3
    assert list_models() == list(caches.glob("hub/*/blobs/*")) == []
    assert snapshot(tmp_path / "mine") == before


def test_rm_deletes_nothing_if_one_model_is_not_paceline_s(tiny, hub, caches):
    hub.add("owner/ours", {"ours-Q8_0.gguf": tiny().read_bytes()})
    hub.add("owner/theirs", {"theirs-Q8_0.gguf": tiny().read_bytes()})
    pull("owner/ours")
    blob = pull("owner/theirs").resolve()
    blob.unlink()
    blob.write_bytes(tiny().read_bytes())  # as if another program had downloaded it again
    add_to_ollama(f"{LIBRARY}/llama/latest", model=tiny())
    before = list_models()
    for name, message in (("theirs", "hf cache rm"), ("llama", "ollama rm"), (tiny(), "No model")):
        with pytest.raises(ModelError, match=message):
            command("rm", "ours", name)
    assert list_models() == before
    assert len(before) == 3
