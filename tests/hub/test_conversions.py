"""The cache of converted models, under changed sources, concurrency, kills and full disks."""

import os
import signal
import subprocess
import sys
import tracemalloc

import pytest

from paceline.conversion import quantize as quantizer
from paceline.errors import ResourceError
from paceline.hub import list_models, pull, resolve_model
from scripts.host import CHECKOUT
from support.checkpoints import write_checkpoint

pytestmark = pytest.mark.usefixtures("hub")

RESOLVE = "import sys; from paceline.hub import resolve_model; print(resolve_model(sys.argv[1]))"
KILL_WHILE_WRITING = (
    "import os, signal; from paceline.conversion.tensors import SourceTensor;"
    "SourceTensor.read_chunks = lambda _: os.kill(os.getpid(), signal.SIGKILL);"
)


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path / "tiny")
    return tmp_path / "tiny"


def gguf_files(caches):
    return list(caches.rglob("*.gguf"))


def test_a_conversion_is_made_once_and_listed(folder, caches):
    path = resolve_model(folder)
    made = path.stat().st_mtime_ns
    assert resolve_model(folder) == resolve_model(f"{folder}:q8_0") == path
    assert path.stat().st_mtime_ns == made
    assert gguf_files(caches) == [path]
    assert [(model.name, model.origin) for model in list_models()] == [
        (f"{folder}:Q8_0", "converted")
    ]


def test_changed_weights_are_noticed_even_with_the_same_size_and_date(folder, caches):
    old = resolve_model(f"{folder}:F16").read_bytes()
    dates = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    write_checkpoint(folder, seed=1)
    for path, date in dates.items():
        os.utime(path, ns=(date, date))
    path = resolve_model(f"{folder}:F16")
    assert path.read_bytes() != old
    assert gguf_files(caches) == [path]


def test_a_repository_is_converted_again_only_when_its_model_changes(hub, folder):
    (folder / "training_args.bin").write_bytes(b"unwanted")
    hub.add_folder("o/r", folder)
    path = pull("o/r:F16")
    assert "training_args.bin" not in hub.fetched()
    hub.repos["o/r"].files["README.md"] = b"edited"
    assert pull("o/r:F16") == path
    write_checkpoint(folder, seed=1)
    hub.add_folder("o/r", folder)
    assert resolve_model("o/r:F16") == path
    newer = pull("o/r:F16")
    assert newer != path
    assert resolve_model("o/r:F16", offline=True) == newer


def test_cached_weights_convert_offline_and_may_be_deleted_afterwards(hub, folder, caches):
    hub.add_folder("o/r", folder)
    resolve_model("o/r:F16")
    hub.requests.clear()
    path = resolve_model("o/r:F32", offline=True)
    for weights in caches.rglob("model.safetensors"):
        weights.resolve().unlink()
    assert resolve_model("o/r:F32") == path
    assert not hub.requests


def test_two_processes_at_once_share_one_file(folder, caches):
    command = [sys.executable, "-c", RESOLVE, folder]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = [child.communicate()[0].strip() for child in children]
    assert outputs == [str(path) for path in gguf_files(caches)] * 2


def test_a_killed_conversion_is_never_used_and_is_cleaned_up(folder, caches):
    killed = subprocess.run([sys.executable, "-c", KILL_WHILE_WRITING + RESOLVE, folder])
    assert killed.returncode == -signal.SIGKILL
    assert gguf_files(caches)
    assert not list_models()
    path = resolve_model(f"{folder}:F16")
    assert gguf_files(caches) == [path]


@pytest.mark.parametrize("room", [1000, 100_000])
def test_a_disk_that_fills_while_converting_keeps_no_file(folder, caches, disk_full_after, room):
    with pytest.raises(ResourceError, match="disk is too full"), disk_full_after(room):
        resolve_model(folder)
    assert not gguf_files(caches)


def test_a_disk_that_fills_while_quantizing_keeps_no_file(
    folder, caches, disk_full_after, monkeypatch
):
    quantize = quantizer.quantize_in_subprocess

    def quantize_on_a_full_disk(*arguments, **options):
        with disk_full_after(50_000):
            return quantize(*arguments, **options)

    monkeypatch.setattr(quantizer, "quantize_in_subprocess", quantize_on_a_full_disk)
    with pytest.raises(ResourceError, match="too full to quantize"):
        resolve_model(folder)
    assert not gguf_files(caches)


def test_memory_does_not_grow_with_a_tensor(folder, monkeypatch):
    monkeypatch.setattr("paceline.conversion.tensors._CHUNK_VALUES", 1 << 16)
    _, weights = write_checkpoint(
        folder, hidden_size=1024, intermediate_size=4096, head_dim=16, num_hidden_layers=1
    )
    tensor_bytes = weights["model.layers.0.mlp.up_proj.weight"].size * 4
    tracemalloc.start()
    try:
        resolve_model(f"{folder}:F32")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < tensor_bytes / 2


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_model_is_downloaded_before_libllama_exists(hub, folder, tiny, kind):
    if kind == "gguf":
        hub.add("owner/tiny", {"tiny-Q8_0.gguf": tiny().read_bytes()})
    else:
        hub.add_folder("owner/tiny", folder)
    script = (
        "import runpy, sys; sys.modules['paceline_libs'] = None;"
        "runpy.run_module('scripts.prefetch', run_name='__main__')"
    )
    subprocess.run([sys.executable, "-c", script, "owner/tiny"], cwd=CHECKOUT, check=True)
    assert any(name.endswith(kind) for name in hub.fetched())
    hub.requests.clear()
    assert resolve_model("owner/tiny").is_file()
    assert hub.fetched() == []
