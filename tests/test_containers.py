"""Folders as people have them, and damaged ones."""

import json
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file
from tokenizers import Tokenizer

import mlxq
from mlxq.checkpoint.safetensors import read_header
from mlxq.checkpoint.shards import read_tensors
from mlxq.writers import shards
from support import folders
from support.folders import assert_same_logits, copy_of, edit_json, edit_tensors, write_container

NAME, SHARD, INDEX = "jq4-granite", "model-00001.safetensors", "model.safetensors.index.json"
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return copy_of(NAME, tmp_path)


def entry(start, stop, dtype="F32", shape=(2,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def test_it_reads_what_the_safetensors_library_writes(tmp_path):
    values = np.arange(60, dtype=np.float16).reshape(12, 5)
    save_file({"a": values, "b": np.array(7), "c": np.zeros((0, 3))}, tmp_path / "f")
    tensors = read_header(tmp_path / "f").tensors
    assert np.array_equal(tensors["a"].read(), values)
    assert np.array_equal(tensors["a"].read_rows(3, 7), values[3:7])
    assert np.array_equal(tensors["a"].transposed().read_rows(1, 4), values.T[1:4])
    assert tensors["b"].read() == 7 and tensors["c"].read().shape == (0, 3)


def test_written_shards_get_an_index(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100)
    (tmp_path / "config.json").touch()
    writer = shards.ShardWriter(tmp_path)
    for name in "abc":
        writer.add(name, np.full(10, ord(name), np.int32))
    writer.close()
    index = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    assert index["b"] == "model-00001-of-00002.safetensors"
    assert folders.read_tensors(tmp_path / index["c"])["c"].tolist() == [99] * 10


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry(0, 8), "b": entry(4, 12)}, "overlaps"),
        ({"a": entry(12, 20)}, "truncated"),
        ({"a": entry(0, 4)}, "needs 8 bytes"),
        ({"a": entry(8, 0)}, "needs 8 bytes"),
        ({"a": entry(-8, 0)}, "valid type, shape and offsets"),
        ({"a": entry(0, 8, shape=(True, 2))}, "valid type, shape and offsets"),
        ({"a": entry(0, 0, shape=(0, 2**40))}, "impossible shape"),
        ({"a": entry(0, 1, "Q4", (3,))}, "impossible shape"),
        ({"a": entry(0, 8, "Q5")}, "type Q5"),
        ({"a": 5}, "valid type"),
        ([], "not a JSON object"),
    ],
)
def test_a_bad_header_is_refused(tmp_path, header, cause):
    write_container(tmp_path / "bad.safetensors", header, bytes(16))
    with pytest.raises(mlxq.MlxqError, match=rf"bad\.safetensors.*{cause}"):
        read_header(tmp_path / "bad.safetensors")


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(st.integers(0, 150), st.sampled_from(b'0189-[]{}",:e.\0\xff')), max_size=3)
)
def test_a_mutated_file_is_read_or_refused(tmp_path, changes):
    path = tmp_path / "f"
    write_container(path, {"a": entry(0, 8), "b": entry(8, 16, "Q4", (2, 8))}, bytes(32))
    data = bytearray(path.read_bytes())
    for at, byte in changes:
        data[at] = byte
    path.write_bytes(data)
    try:
        tensors = read_header(path).tensors
    except mlxq.MlxqError as error:
        assert str(path) in str(error)
    else:
        assert all(tensor.read().nbytes == tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:100], "ends inside its header"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html>", "not a safetensors file"),
    ],
)
def test_a_damaged_shard(folder, content, cause):
    (folder / SHARD).write_bytes(content((folder / SHARD).read_bytes()))
    with pytest.raises(mlxq.MlxqError, match=f"{SHARD}.*{cause}"):
        mlxq.load(folder)


def test_untidy_paths_and_files(folder, monkeypatch):
    untidy = folder.rename(folder.with_name("modèle [4bit]"))
    for name in (".DS_Store", f"._{SHARD}", "consolidated.safetensors", "model-00002.safetensors"):
        (untidy / name).write_bytes(b"junk")
    (untidy / SHARD).rename(untidy.parent / "blob")
    (untidy / SHARD).symlink_to("../blob")
    monkeypatch.setenv("HOME", str(untidy.parent))
    for path in (f"~/{untidy.name}/", untidy / "config.json", str(untidy / SHARD)):
        assert_same_logits(path, NAME)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(folder, encoding):
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_same_logits(folder, NAME)


def test_a_stale_index_gives_way_to_the_files(folder):
    (folder / SHARD).rename(folder / "weights.safetensors")
    with pytest.warns(mlxq.MlxqWarning, match="only files that are gone"):
        assert_same_logits(folder, NAME)


@pytest.mark.parametrize(
    ("file", "cause"),
    [("model-00002.safetensors", "not in this folder"), ("../x.safetensors", "outside")],
)
def test_a_bad_index_entry(folder, file, cause):
    files = json.loads((folder / INDEX).read_text())["weightFileMap"]
    edit_json(folder / INDEX, weightFileMap=files | {Q_PROJ: file})
    with pytest.raises(mlxq.MlxqError, match=cause):
        read_tensors(folder)


def test_a_tensor_in_two_files_needs_an_index(folder):
    (folder / INDEX).unlink()
    os.link(folder / SHARD, folder / "copy.safetensors")
    with pytest.raises(mlxq.MlxqError, match="both hold tensor"):
        mlxq.load(folder)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text('{\n"a": }'), "config.json.*line 2"),
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer"),
        (lambda f: (f / "tokenizer.json").write_text("{"), "tokenizer.json.*line 1"),
        (lambda f: edit_json(f / "config.json", model_type="nonesuch"), "'nonesuch'"),
        (lambda f: edit_json(f / "config.json", model_file="model.py"), "never code"),
        (lambda f: edit_json(f / "config.json", hidden_size="wide"), "does not describe"),
        (lambda f: edit_json(f / "config.json", vocab_size=385), r"\[385, 256\].*\[384, 256\]"),
        (lambda f: edit_tensors(f, lambda t: t.pop("model.norm.weight")), "needs model.norm"),
        (lambda f: edit_tensors(f, lambda t: t.update(x=np.float32([1]))), "no place for x"),
        (
            lambda f: edit_json(f / "config.json", num_hidden_layers=1, layer_types=["attention"]),
            "no place for model.layers.1",
        ),
    ],
)
def test_a_folder_that_cannot_load_says_why(folder, damage, cause):
    damage(folder)
    with pytest.raises(mlxq.MlxqError, match=cause):
        mlxq.load(folder)


def test_a_mistyped_path_is_not_a_hub_error(tmp_path):
    with pytest.raises(mlxq.MlxqError, match=r"does not exist\. Give the path"):
        mlxq.load(str(tmp_path / "typo"))


@pytest.mark.parametrize("changes", [{"rms_norm_eps": 1}, {"use_cache": "yes"}])
def test_the_tokenizer_loads_whatever_transformers_thinks_of_the_config(tmp_path, changes):
    folder = copy_of("jq4-llama-i8", tmp_path)
    text = "The capital of France"
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    edit_json(folder / "config.json", **changes)
    assert mlxq.load(folder)[1].encode(text) == expected


def test_limits_on_tensors_and_layers(folder):
    edit_json(folder / "config.json", num_hidden_layers=10**9)
    with pytest.raises(mlxq.MlxqError, match="num_hidden_layers is 1000000000, and the limit"):
        mlxq.load(folder)
    write_container(folder / SHARD, [{"data_offsets": 0}] * 500_001, b"")
    with pytest.raises(mlxq.MlxqError, match="more than 500,000 tensors"):
        mlxq.load(folder)
