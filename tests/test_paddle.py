"""PaddleNLP: the worked values, the variations that no test checkpoint has, and the writer."""

import json
import pickle

import numpy as np
import pytest

import mlxq
from mlxq.writers.paddle import quantize_fp8, quantize_int8
from mlxq.writers.quantize import quantize
from mlxq.writers.settings import Settings
from support import packing
from support.folders import (
    BF16,
    assert_same_logits,
    copy_of,
    edit_json,
    edit_settings,
    read_tensors,
    relative_error,
)
from support.models import assert_runs_like, float_model, write_model
from test_architectures import Case

FP8, LAYER = "paddle-llama-per-tensor", "model.layers.0."
E4M3 = np.delete(packing.e4m3_values(), [0x7F, 0xFF])


def random_codes(rng, shape, kind):
    """Q `[inputs, outputs]`, its scales as the JSON holds them, and W `[outputs, inputs]`."""
    rows, columns = shape
    bound = {"fp8": 448, "int8": 127}.get(kind, 7)
    codes = rng.choice(E4M3 if kind == "fp8" else np.arange(-bound, bound + 1), (columns, rows))
    scale_shape = {"fp8": (), "int4 groups": (columns // 64, rows)}.get(kind, (rows,))
    scales = np.float32(rng.uniform(0.1, 0.2, scale_shape))
    spread = np.repeat(scales, 64, axis=0) if scales.ndim == 2 else scales
    return codes, scales.tolist(), np.float32(codes / bound * spread).T


def paddle_model(tmp_path, architecture, kind, edit=None, skip="nothing", **changes):
    """`edit(tensors, scales, floats)` alters the checkpoint and its float twin alike."""
    config, floats = float_model(architecture)
    rng, tensors, scales = np.random.default_rng(5), {}, {}
    for name, values in floats.items():
        is_linear = values.ndim == 2 and "embed" not in name
        if is_linear and "head" not in name and skip not in name:
            own = kind(name) if callable(kind) else kind
            tensors[name], scales[name + "_quanter"], floats[name] = random_codes(
                rng, values.shape, own
            )
        else:
            tensors[name] = values.T if is_linear else values
    if config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = floats["model.embed_tokens.weight"]
    if edit:
        edit(tensors, scales, floats)

    def renamed(items):
        return {k.replace("model.", config["model_type"] + ".", 1): v for k, v in items.items()}

    stored = {k: v if v.dtype == "f2" else v.astype(BF16).view("u2") for k, v in tensors.items()}
    folder = write_model(tmp_path / "model", config | changes, renamed(stored))
    (folder / "weight_scales.json").write_text(json.dumps(renamed(scales)))
    return folder, config, floats


def test_the_worked_values_are_written():
    weights = np.float32([0.74609375, -0.25, 0.10009766, 0.00099945, 1.00136e-5])
    assert quantize_fp8(weights, weights[0]).tolist() == [448, -144, 60, 0.625, 0.005859375]
    weights = np.float32([[0.5, -0.02], [-0.25, 0.0625], [0.1, 0.03]])
    assert quantize_int8(weights, np.float32([0.5, 0.0625])).tolist() == [
        [127, -41],
        [-64, 127],
        [25, 61],
    ]


@pytest.mark.parametrize("kind", ["fp8", "int8", "int4", "int4 groups"])
@pytest.mark.parametrize("architecture", ["llama-tied", "qwen2"])
def test_the_codes_decide_the_kind(tmp_path, architecture, kind, backend):
    label = {"quantization_config": {"quant_type": "a8w8"}}
    assert_runs_like(*paddle_model(tmp_path, architecture, kind, skip="down", **label), backend)


@pytest.mark.parametrize("other", ["fp8", "int4", "int4 groups"])
@pytest.mark.parametrize("chosen", ["mlp", "self_attn"])
def test_linears_of_different_kinds(tmp_path, chosen, other):
    assert_runs_like(*paddle_model(tmp_path, "llama", lambda n: other if chosen in n else "int8"))


@pytest.mark.parametrize("skip", ["gate", "nothing"])
def test_experts_and_their_router(tmp_path, skip):
    assert_runs_like(*paddle_model(tmp_path, "mixtral", "int8", skip=skip))


@pytest.mark.parametrize(
    ("dtype", "protocol", "kind"), [("f2", 4, "fp8"), ("f4", 4, "int8"), ("f4", 2, "fp8")]
)
def test_sharded_pickles_of_other_floats(tmp_path, dtype, protocol, kind):
    # As in Qwen2-1.5B's config, which names a window and does not use it.
    window = {"use_sliding_window": False, "sliding_window": 4, "max_window_layers": 0}
    folder, config, floats = paddle_model(tmp_path, "qwen2", kind, seq_length=4, **window)
    tensors = read_tensors(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {key: f"model_state-0000{i % 2 + 1}-of-00002.pdparams" for i, key in enumerate(tensors)}
    for file in set(files.values()):
        state = {k: v.view(BF16).astype(dtype) for k, v in tensors.items() if files[k] == file}
        (folder / file).write_bytes(pickle.dumps(state, protocol))
    (folder / "model_state.pdparams.index.json").write_text(json.dumps({"weight_map": files}))
    assert_runs_like(folder, config, floats)


def test_a_converted_copy_that_kept_paddles_config_is_an_ordinary_model(tmp_path):
    config, floats = float_model("llama")
    folder = write_model(tmp_path / "model", config | {"paddlenlp_version": "3.0.0b4"}, floats)
    (folder / "weight_scales.json").write_text('{"llama.layers.0.mlp.up_proj.weight_quanter": 1}')
    assert_runs_like(folder, config, floats)


@pytest.mark.parametrize("name", ["mistral", "qwen2_moe-yarn"])
def test_unquantized_models_give_the_logits_of_transformers(tmp_path, name):
    case = Case(name, tmp_path)
    prefix = case.config["model_type"] + "."
    case.weights = {
        key.replace("model.", prefix): value if "embed" in key else value.T
        for key, value in case.weights.items()
    }
    case.check()


def test_fused_linears(tmp_path):
    def fuse(tensors, scales, floats):
        for fused, parts, blocks in (
            ("self_attn.qkv_proj", ("self_attn.q", "self_attn.k", "self_attn.v"), 2),
            ("mlp.gate_up_fused_proj", ("mlp.gate", "mlp.up"), 1),
        ):
            for items, suffix in (
                (tensors, "weight"),
                (tensors, "bias"),
                (scales, "weight_quanter"),
            ):
                if f"{LAYER}{parts[0]}_proj.{suffix}" in items:
                    values = [np.array(items.pop(f"{LAYER}{p}_proj.{suffix}")) for p in parts]
                    by_head = [v.reshape(*v.shape[:-1], blocks, -1) for v in values]
                    whole = np.concatenate(by_head, axis=-1).reshape(*values[0].shape[:-1], -1)
                    items[f"{LAYER}{fused}.{suffix}"] = whole.tolist() if items is scales else whole

    assert_runs_like(*paddle_model(tmp_path, "qwen2", "int8", fuse))


def test_smoothing_and_shifting(tmp_path, backend):
    rng = np.random.default_rng(6)

    def vector(size, mean=0):
        return (mean + rng.normal(size=size) * 0.2).astype(BF16).astype(np.float32)

    def shift(tensors, scales, floats):
        before = {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}
        for norm in before.values():
            tensors[f"{LAYER}{norm}.bias"] = vector(128)
            tensors[f"{LAYER}{norm}.layer.weight"] = tensors[f"{LAYER}{norm}.weight"]
        for module in [name[:-7] for name in floats if name.endswith("_proj.weight")]:
            weight = floats[module + ".weight"]
            tensors[module + ".bias"] = vector(len(weight))
            if module.endswith(("o_proj", "down_proj")):
                offset = tensors[module + ".shift_bias"] = vector(weight.shape[1])
                tensors[module + ".smooth_weight"] = vector(weight.shape[1], 1)
                weight = floats[module + ".weight"] = weight * tensors[module + ".smooth_weight"]
            else:
                offset = tensors[f"{LAYER}{before[module.split('.')[3]]}.bias"]
            floats[module + ".bias"] = tensors[module + ".bias"] + weight @ offset

    folder, config, floats = paddle_model(tmp_path, "llama", "int8", shift, skip="down")
    assert_runs_like(folder, config | {"attention_bias": True, "mlp_bias": True}, floats, backend)


@pytest.mark.parametrize(
    ("kind", "equivalent"),
    [
        ("linear", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("ntk", {"rope_theta": 5000 * 4 ** (32 / 30)}),
        ("dynamic_ntk", {"rope_theta": 5000 * (4 * 12 / 8 - 3) ** (32 / 30)}),  # 12 tokens
    ],
)
def test_paddles_own_rope_scaling(tmp_path, kind, equivalent):
    scaling = {"rope_scaling_type": kind, "rope_scaling_factor": 4, "max_position_embeddings": 8}
    folder, config, floats = paddle_model(tmp_path, "llama", "fp8", **scaling)
    assert_runs_like(folder, config | equivalent, floats)


def test_activation_scales_are_not_needed(tmp_path):
    folder = copy_of(FP8, tmp_path)
    for name in ("act_scales.json", "cachekv_scales.json"):
        (folder / name).unlink()
    assert_same_logits(folder, FP8)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "weight_scales.json").unlink(), "weight_scales.json is missing"),
        (lambda f: (f / "weight_scales_0.json").touch(), "tensor-parallel"),
        (
            lambda f: edit_settings(f, weight_quantize_algo="weight_only_int8"),
            "weight_quantize_algo",
        ),
        (lambda f: edit_json(f / "config.json", alibi=True), "alibi"),
        (lambda f: edit_json(f / "config.json", model_type="gemma"), "'gemma'"),
    ],
)
def test_refusals(tmp_path, damage, cause):
    damage(folder := copy_of(FP8, tmp_path))
    with pytest.raises(mlxq.MlxqError, match=cause):
        mlxq.load(folder)


@pytest.mark.parametrize(
    ("value", "cause"),
    [(..., "has no scales"), (-1, "has no scales"), ([1, 2], "does not fit"), ("x", "scales")],
)
def test_a_lost_or_wrong_scale(tmp_path, value, cause):
    key = "llama.layers.1.mlp.up_proj.weight_quanter"
    edit_json((folder := copy_of(FP8, tmp_path)) / "weight_scales.json", **{key: value})
    with pytest.raises(mlxq.MlxqError, match=f"up_proj.*{cause}"):
        mlxq.load(folder)


@pytest.mark.parametrize(
    ("module", "value", "cause"),
    [("self_attn.k_proj", 57344, "e5m2"), ("mlp.up_proj", 17, r"not FP8 \(e4m3\) codes")],
)
def test_values_that_are_not_e4m3(tmp_path, module, value, cause):
    def spoil(tensors, scales, floats):
        tensors[f"{LAYER}{module}.weight"][3, 4] = value

    with pytest.raises(mlxq.MlxqError, match=cause):
        mlxq.load(paddle_model(tmp_path, "llama", "fp8", spoil)[0])


@pytest.mark.parametrize(
    ("name", "bound", "error"), [("paddle-fp8", 448, 0.03), ("paddle-int8", 127, 0.008)]
)
@pytest.mark.parametrize("architecture", ["llama-tied", "qwen2"])
def test_a_written_model_decodes_by_the_formats_rules(tmp_path, architecture, name, bound, error):
    config, floats = float_model(architecture)
    source = write_model(tmp_path / "float", config, {k: v.astype(BF16) for k, v in floats.items()})
    quantize(str(source), name, output := tmp_path / "model", None, Settings())
    state = pickle.loads((output / "model_state.pdparams").read_bytes())
    scales = json.loads((output / "weight_scales.json").read_text())
    assert len(scales) == 7
    assert state["lm_head.weight"].shape == ((384, 128) if "tied" in architecture else (128, 384))
    for key, largest in scales.items():
        codes = state[key.removesuffix("_quanter")].view(BF16).astype(np.float32)
        assert np.abs(codes).max() == bound
        name = "model." + key.partition(".")[2].removesuffix("_quanter")
        original, floats[name] = floats[name], np.float32(codes / bound * np.array(largest)).T
        assert relative_error(floats[name], original) < error
    assert_runs_like(output, config, floats)
