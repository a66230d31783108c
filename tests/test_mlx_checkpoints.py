"""Unquantized and MLX-quantized models, against mlx-lm."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

import mlxq
from support.folders import BF16, edit_json, edit_tensors, logits, relative_error
from support.models import ARCHITECTURES, IDS, assert_runs_like, float_model, write_model


def converted(tmp_path, architecture, **options):
    source = write_model(tmp_path / "float", *float_model(architecture))
    mlx_lm.convert(str(source), str(tmp_path / "model"), True, dtype="float32", **options)
    return tmp_path / "model"


def assert_like_mlx_lm(folder, backend="cpu", expected=None):
    expected = logits(mlx_lm.load(str(folder))[0], IDS) if expected is None else expected
    assert relative_error(logits(mlxq.load(folder, "float32", backend)[0], IDS), expected) < 1e-4


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_unquantized(tmp_path, architecture, backend):
    config, weights = float_model(architecture)
    stored = {name: values.astype(BF16) for name, values in weights.items()}
    assert_runs_like(write_model(tmp_path / "model", config, stored), config, weights, backend)


@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 64), (4, 128), (5, 32), (6, 64), (8, 64)])
def test_every_width(tmp_path, backend, bits, group):
    assert_like_mlx_lm(converted(tmp_path, "mixtral", q_bits=bits, q_group_size=group), backend)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kind_of_architecture(tmp_path, architecture):
    assert_like_mlx_lm(converted(tmp_path, architecture, q_group_size=32))


def test_the_tensors_decide_when_the_config_is_wrong(tmp_path):
    def mixed(path, module):
        return {"k_proj": {"bits": 8, "group_size": 32}, "v_proj": False}.get(path[-6:], True)

    folder = converted(tmp_path, "llama-tied", quant_predicate=mixed)
    expected = logits(mlx_lm.load(str(folder))[0], IDS)
    edit_json(folder / "config.json", quantization={"bits": 2, "group_size": 128})
    assert_like_mlx_lm(folder, expected=expected)


def test_a_missing_scale_is_refused(tmp_path):
    edit_tensors(folder := converted(tmp_path, "llama"), lambda t: t.pop("lm_head.scales"))
    with pytest.raises(mlxq.MlxqError, match=r"lm_head\.scales is missing"):
        mlxq.load(folder)


def test_a_redundant_head_and_buffers_are_skipped(tmp_path):
    config, weights = float_model("cohere")
    extra = {
        "lm_head.weight": weights["model.embed_tokens.weight"],
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32),
    }
    assert_runs_like(write_model(tmp_path / "model", config, weights | extra), config, weights)


def test_experts_take_any_broadcast(tmp_path):
    folder = converted(tmp_path, "mixtral")
    ours, theirs = (
        model.layers[0].block_sparse_moe.switch_mlp.up_proj
        for model in (mlxq.load(folder, "float32")[0], mlx_lm.load(str(folder))[0])
    )
    x, indices = mx.random.normal((1, 2, 3, 128)), mx.array([[3, 0], [1, 1], [2, 0]])
    assert relative_error(ours(x, indices), theirs(x, indices)) < 1e-5
