"""`paceline convert`. The converter itself is tested in tests/conversion."""

import json
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

from paceline.api.convert import convert
from paceline.cli.convert import convert as command
from paceline.errors import ModelError, OptionError
from paceline.hub import resolve_model
from support import stock
from support.bert_checkpoint import TOKENS, reference_rows, write_bert
from support.checkpoints import PROSE, edit_json, write_checkpoint, write_json, write_weights
from support.hub import stand_in_hub
from support.reference import reference_logits

PROMPT = list(range(100, 160, 5))


@pytest.fixture(autouse=True)
def hub(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stand_in_hub(tmp_path_factory.mktemp("caches")) as hub:
        yield hub


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint") / "tiny"
    return folder, reference_logits(*write_checkpoint(folder), PROMPT)


@pytest.fixture
def folder(checkpoint):
    return checkpoint[0]


def types_of(path):
    return {name: kind.name for name, (kind, _) in stock.contents(path)[1].items()}


def test_by_default_it_keeps_bf16_and_writes_to_the_current_folder(folder, tmp_path):
    result = CliRunner().invoke(command, [str(folder)], catch_exceptions=False)
    assert result.stdout == "tiny-BF16.gguf\n"
    assert (tmp_path / "tiny-BF16.gguf").read_bytes() == resolve_model(
        f"{folder}:BF16"
    ).read_bytes()


@pytest.mark.parametrize(("outtype", "tolerance"), [("f32", 0.03), ("F16", 0.03), ("q8_0", 0.3)])
def test_logits_agree_with_a_reference(checkpoint, outtype, tolerance):
    folder, expected = checkpoint
    [path] = convert(folder, "x-{ftype}.gguf", outtype=outtype).paths
    assert path.name == f"x-{outtype.lower()}.gguf"
    assert types_of(path)["blk.0.attn_q.weight"] == outtype.upper()
    np.testing.assert_allclose(stock.logits(path, PROMPT), expected, atol=tolerance)


@pytest.mark.parametrize("outtype", ["TQ1_0", "TQ2_0"])
def test_rows_too_short_for_a_block_stay_f16(folder, outtype):
    written = convert(folder, outtype=outtype)
    types = types_of(written.paths[0])
    assert types == {tensor.name: tensor.type for tensor in written.tensors}
    assert (types["blk.0.ffn_down.weight"], types["blk.0.ffn_up.weight"]) == (outtype, "F16")
    assert np.isfinite(stock.logits(written.paths[0], PROMPT)).all()


@pytest.mark.parametrize(
    ("limit", "shards"), [({"split_max_tensors": 8}, 3), ({"split_max_size": "200K"}, 2)]
)
def test_shards_give_the_logits_of_one_file(folder, tmp_path, limit, shards):
    paths = convert(folder, tmp_path / "x.gguf", **limit).paths
    assert paths == sorted(tmp_path.iterdir())
    assert paths[0].name == f"x-00001-of-{shards:05}.gguf"
    whole = convert(folder).paths[0]
    np.testing.assert_array_equal(stock.logits(paths[0], PROMPT), stock.logits(whole, PROMPT))


def test_a_dry_run_writes_nothing_and_predicts_the_size(folder, tmp_path):
    result = CliRunner().invoke(command, [str(folder), "--dry-run", "--json"])
    assert not list(tmp_path.iterdir())
    tensors = stock.contents(convert(folder).paths[0])[1].values()
    assert json.loads(result.stdout)["size_bytes"] == sum(data.nbytes for _, data in tensors)


def test_a_vocabulary_alone_fetches_no_weights(folder, hub):
    hub.add_folder("acme/tiny", folder)
    [path] = convert("acme/tiny", vocab_only=True).paths
    assert "model.safetensors" not in hub.fetched()
    assert not types_of(path)
    assert stock.tokenize(path, PROSE) == stock.tokenize(convert("acme/tiny").paths[0], PROSE)


@pytest.mark.parametrize("flags", ["--mmproj", "--mtp", "--dspark", "--target-model-dir x"])
def test_projectors_and_heads_are_left_to_llama_cpp(folder, flags):
    with pytest.raises(OptionError, match=rf"{flags.split()[0]}, use .*convert_hf_to_gguf\.py"):
        CliRunner().invoke(command, [str(folder), *flags.split()], catch_exceptions=False)


def test_bad_requests_are_explained(folder, tmp_path):
    for name, options, message in (
        (f"{folder}:Q8_0", {}, "without a tag"),
        (folder, {"outfile": folder / "model.safetensors"}, "replace the input"),
        (folder, {"outfile": "absent/x.gguf"}, "no folder absent"),
        (folder, {"outfile": "absent/"}, "no such folder"),
        (folder, {"split_max_size": "big"}, "K, M or G"),
        (folder, {"base": "acme/tiny"}, "base does not apply"),
    ):
        with pytest.raises(OptionError, match=message):
            convert(name, **options)
    write_checkpoint(tmp_path / "other")
    edit_json(tmp_path / "other/config.json", architectures=["GemmaForCausalLM"])
    with pytest.raises(ModelError, match=r"GemmaForCausalLM.*convert_hf_to_gguf\.py"):
        convert(tmp_path / "other")


def test_an_adapter_is_recognised(folder, hub, tmp_path):
    (lora := tmp_path / "lora").mkdir()
    write_json(lora / "adapter_config.json", {"r": 2, "base_model_name_or_path": "acme/gone"})
    module = "base_model.model.model.layers.0.mlp.up_proj"
    shapes = {f"{module}.lora_A.weight": (2, 64), f"{module}.lora_B.weight": (256, 2)}
    write_weights(lora, {name: np.ones(shape) for name, shape in shapes.items()})
    (lora / "model.safetensors").rename(lora / "adapter_model.safetensors")
    hub.add_folder("acme/lora", lora)

    planned = convert("acme/lora", base=folder, dry_run=True)
    assert not planned.paths[0].exists()
    assert convert("acme/lora", base=folder) == planned
    assert types_of("lora-F32.gguf") == {f"blk.0.ffn_up.weight.lora_{x}": "F32" for x in "ab"}


@pytest.mark.parametrize(
    ("pooling", "modules", "row"),
    [
        (None, None, "mean"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, None, "mean"),
        ({"pooling_mode_cls_token": True, "pooling_mode": "mean"}, None, 0),
        ({"pooling_mode_lasttoken": True}, None, -1),
        ({"pooling_mode": "cls"}, {"modules.pooling.Pooling": "pooling", "Normalize": "2"}, 0),
        ({"pooling_mode": "lasttoken", "pooling_mode_cls_token": False}, {"MyPooling": "p"}, -1),
    ],
)
def test_berts_embeddings_agree_with_a_reference(tmp_path, pooling, modules, row):
    weights = write_bert(tmp_path / "bert", pooling, modules)
    tokens = [TOKENS.index(text) for text in ("[CLS]", "the", "fox", "##es", ".", "[SEP]")]
    rows = reference_rows(weights, tokens)
    [path] = convert(tmp_path / "bert").paths
    assert stock.tokenize(path, "The FOXES.") == tokens
    found = stock.embedding(path, tokens)
    np.testing.assert_allclose(found, rows.mean(0) if row == "mean" else rows[row], atol=0.02)


@pytest.mark.parametrize(
    ("pooling", "modules", "message"),
    [
        ({}, {"models.Pooling": "1_Pooling", "models.Dense": "2_Dense"}, "has a Dense module"),
        ({"pooling_mode_max_tokens": True}, None, "pools by max_tokens"),
        ({"pooling_mode": ["mean", "cls"]}, None, "pools by mean and cls"),
        ({}, {"Normalize": "1", "Pooling": "absent"}, r"absent/config\.json is missing"),
    ],
)
def test_a_bert_whose_vectors_would_differ_is_refused(tmp_path, pooling, modules, message):
    write_bert(tmp_path / "bert", pooling, modules)
    with pytest.raises(ModelError, match=message):
        convert(tmp_path / "bert")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tiny-BF16.gguf", {}),
        ("x.gguf", {"outfile": "x.gguf"}),
        ("x-00002-of-00003.gguf", {"outfile": "x.gguf", "split_max_tensors": 8}),
    ],
)
def test_a_file_that_exists_is_replaced_only_by_force(folder, tmp_path, name, options):
    (old := tmp_path / name).write_text("old")
    with (
        mock.patch("paceline.conversion.writer.ModelWriter.write") as write,
        pytest.raises(OptionError, match=f"{name} exists"),
    ):
        convert(folder, **options)
    assert not write.called
    convert(folder, dry_run=True, **options)
    assert (old.read_text(), list(tmp_path.iterdir())) == ("old", [old])
    convert(folder, force=True, **options)
    assert old.read_bytes().startswith(b"GGUF")
