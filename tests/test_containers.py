"""Safetensors files, and folders that do not match their config."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer

import mlxq
from mlxq.checkpoint.safetensors import read_header
from mlxq.writers import shards
from support import folders
from support.folders import copy_of, edit_json, edit_tensors, write_container

NAME, INDEX = "jq4-granite", "model.safetensors.index.json"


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


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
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


@pytest.mark.parametrize("changes", [{"rms_norm_eps": 1}, {"use_cache": "yes"}])
def test_the_tokenizer_loads_whatever_transformers_thinks_of_the_config(tmp_path, changes):
    folder = copy_of("autoround-llama-2-3bit", tmp_path)
    text = "The capital of France"
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    edit_json(folder / "config.json", **changes)
    assert mlxq.load(folder)[1].encode(text) == expected
