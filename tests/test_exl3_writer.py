"""`mlxq quantize --format exl3`, read back by a NumPy decoder that shares no code with it."""

import hashlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mlxq.errors import BackendError, CheckpointError, UnsupportedError
from mlxq.writers import exl3_encoder
from mlxq.writers.exl3_encoder import Encoder, Matrix
from mlxq.writers.quantize import quantize
from mlxq.writers.settings import Settings

REFERENCE = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "exl3_weight_error.py"))
decode, decode_tiles = REFERENCE["decode"], REFERENCE["decode_tiles"]

RATES = (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8)
# No code of 4 bits has less error than 2^-4 on Gaussian weights. JQ4, with 5 bits, has 0.086.
ERROR_AT_4_BITS = 0.075
LAYER = "model.layers.0."


@pytest.fixture(scope="module")
def encoder():
    return Encoder()


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected.astype(np.float64))


def encode(encoder, weights, bits=4):
    return encoder.encode(Matrix("test", *weights.shape, lambda a, b: weights[a:b]), bits)


def round_trip(encoder, weights, bits=4):
    encoded = encode(encoder, weights, bits)
    return decode(encoded.trellis, encoded.suh, encoded.svh)[: len(weights), : weights.shape[1]]


def float_model(folder, tensors, **config):
    """`tensors` maps names to arrays, or to the shapes of random ones."""
    tensors = {"model.embed_tokens.weight": (100, 64), "model.norm.weight": (64,)} | tensors
    arrays = {
        name: gaussian(*value, seed=seed).astype(ml_dtypes.bfloat16)
        if isinstance(value, tuple)
        else value
        for seed, (name, value) in enumerate(tensors.items())
    }
    (folder / "float").mkdir()
    save_file(arrays, folder / "float" / "model.safetensors")
    config = {"model_type": "llama", "tie_word_embeddings": True} | config
    (folder / "float" / "config.json").write_text(json.dumps(config))
    return {name: values.astype(np.float32) for name, values in arrays.items()}


def write(folder):
    quantize(str(folder / "float"), "exl3", folder / "exl3", None, Settings())
    return load_file(folder / "exl3" / "model.safetensors")


def assert_holds(written, module, weights, bound=ERROR_AT_4_BITS):
    padded = decode(*(written[f"{module}.{leaf}"] for leaf in ("trellis", "suh", "svh")))
    assert f"{module}.weight" not in written
    assert relative_error(padded[: len(weights), : weights.shape[1]], weights) < bound
    assert not padded[len(weights) :].any()


@pytest.mark.parametrize(
    ("n", "corners"),
    [(40, (-0.063894, 0.049910, -0.424438)), (96, (-0.123081, 0.102221, -0.485742))],
)
def test_the_reference_decoder_agrees_with_exllamav3(n, corners):
    digest = hashlib.sha256(REFERENCE["CODEBOOK"].astype("<f2").tobytes()).hexdigest()
    assert digest.startswith("bc48d02cb1c14939")
    words = (40503 * np.arange(1, 64 * n + 1) ** 2 // 8).astype(np.int16).reshape(8, 8, n)
    i = np.arange(128)
    weights = decode(words, (-1) ** i * (1 + i % 3) / 16, 1 + i % 5 / 4)
    assert weights[[0, 1, 127], [0, 2, 5]] == pytest.approx(corners, abs=2e-6)


@pytest.mark.parametrize("bits", RATES)
def test_the_pruned_search_is_within_5_percent_of_the_full_one(encoder, bits):
    tiles = gaussian(12, 256) * exl3_encoder.TUNING[bits][0]
    words, reported = encoder.search(tiles, bits)
    pruned = np.square(decode_tiles(words) - tiles).sum()
    full = sum(REFERENCE["full_search"](tile, bits) for tile in tiles)
    assert np.sqrt(pruned / full) < 1.05
    assert reported.sum() == pytest.approx(pruned, rel=0.02)


@pytest.mark.parametrize("bits", [1, 2.5, 4, 8])
def test_the_search_ends_on_tiles_that_are_far_from_gaussian(encoder, bits):
    tiles = np.outer([0, 1, -3, 1e4], np.ones(256)).astype(np.float32)
    tiles[3, ::2] *= -1
    words, reported = encoder.search(tiles, bits)
    errors = np.square(decode_tiles(words) - tiles).sum(axis=1)
    assert reported == pytest.approx(errors, rel=0.01, abs=0.01)
    assert (errors < np.square(tiles).sum(axis=1) + 256).all()


@pytest.mark.parametrize("bits", RATES)
def test_every_rate_is_near_the_gaussian_limit(encoder, bits):
    weights = gaussian(128, 128) * 0.02
    assert 2**-bits < relative_error(round_trip(encoder, weights, bits), weights) < 1.3 * 2**-bits


def test_uneven_channels_and_empty_ones(encoder):
    weights = gaussian(200, 150) * np.logspace(-2, 1, 200)[:, None] * np.logspace(0, -2, 150)
    weights[7] = weights[:, 140] = 0
    restored = round_trip(encoder, weights.astype(np.float32))
    assert not restored[7].any() and not restored[:, 140].any()
    assert relative_error(restored, weights) < ERROR_AT_4_BITS
    assert relative_error(restored[:5], weights[:5]) < 0.1


@pytest.mark.parametrize("size", [1e-10, 1e-6, 1e5, 1e8])
def test_sizes_beyond_float16(encoder, size):
    weights = gaussian(128, 128) * size
    assert relative_error(round_trip(encoder, weights), weights) < ERROR_AT_4_BITS


@pytest.mark.parametrize("size", [0, 1e-35])
def test_weights_too_small_for_any_scale_become_zeros(encoder, size):
    assert not round_trip(encoder, gaussian(128, 128) * size).any()


def test_weights_too_large_for_any_scale_are_refused(encoder):
    with pytest.raises(UnsupportedError, match="test has weights too large"):
        encode(encoder, gaussian(128, 128) * 1e30)


@pytest.mark.parametrize("size", [0.4, 2.5])
def test_the_gain_makes_up_for_the_size_of_the_tiles(encoder, size):
    assert 0.75 < encoder.best_gain(gaussian(32, 256) * size, 4) * size < 1.05


def test_the_gain_allows_for_a_large_weight_outside_the_sample(encoder):
    # An outer product of two rows of H is, but for the random signs, one entry of Q.
    weights = gaussian(256, 256)
    scales = encode(encoder, weights, 8)
    row = REFERENCE["HADAMARD"][17] / np.sqrt(128)
    weights[:128, :128] += 7 * np.outer(
        row * np.sign(scales.svh[:128]), row * np.sign(scales.suh[:128])
    )
    # Clipping it at the usual gain would by itself cost (7 - 3.45 / 0.75) / 256 = 0.0094.
    assert relative_error(round_trip(encoder, weights, 8), weights) < 0.008


def test_stripes_join_up(encoder, monkeypatch):
    monkeypatch.setattr(exl3_encoder, "_STRIPE_WEIGHTS", 1)
    monkeypatch.setattr(exl3_encoder, "_TILES_PER_CALL", 50)
    weights = gaussian(300, 130)
    assert relative_error(round_trip(encoder, weights), weights) < ERROR_AT_4_BITS


def test_a_tied_model_with_padding_and_a_bias(tmp_path):
    q = LAYER + "self_attn.q_proj"
    source = float_model(tmp_path, {f"{q}.weight": (192, 64), f"{q}.bias": (192,)})
    written = write(tmp_path)
    assert {name: (values.dtype.name, values.shape) for name, values in written.items()} == {
        "model.embed_tokens.weight": ("bfloat16", (100, 64)),
        "model.norm.weight": ("bfloat16", (64,)),
        f"{q}.trellis": ("int16", (8, 16, 64)),
        f"{q}.suh": ("float16", (128,)),
        f"{q}.svh": ("float16", (256,)),
        f"{q}.bias": ("float16", (256,)),
        f"{q}.mul1": ("int32", ()),
        "lm_head.trellis": ("int16", (8, 8, 96)),
        "lm_head.suh": ("float16", (128,)),
        "lm_head.svh": ("float16", (128,)),
        "lm_head.mul1": ("int32", ()),
    }
    assert written[f"{q}.mul1"] == 0x83DCD12D - 2**32
    assert written[f"{q}.bias"] == pytest.approx([*source[f"{q}.bias"], *[0] * 64], abs=1e-6)
    assert_holds(written, q, source[f"{q}.weight"])
    assert_holds(written, "lm_head", source["model.embed_tokens.weight"], 0.02)

    config = json.loads((tmp_path / "exl3" / "config.json").read_text())
    label = json.loads((tmp_path / "exl3" / "quantization_config.json").read_text())
    storage = label.pop("tensor_storage")
    assert config["tie_word_embeddings"] is False
    assert config["quantization_config"] == label
    assert label == {
        "quant_method": "exl3",
        "version": "1.6.5",
        "bits": 4,
        "head_bits": 6,
        "out_scales": "always",
        "codebook": "mul1",
    }
    assert {name for entry in storage.values() for name in entry["stored_tensors"]} == set(written)
    assert storage[q].pop("stored_tensors")[f"{q}.trellis"] == {
        "shape": [8, 16, 64],
        "n_bytes": 16384,
        "dtype": "torch.int16",
    }
    assert storage[q] == {
        "quant_format": "exl3",
        "bits_per_weight": 4,
        "mul1_multiplier": 2212286765,
    }


@pytest.mark.parametrize(
    ("model_type", "parent", "names"),
    [
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
    ],
)
def test_fused_experts_are_written_one_by_one(tmp_path, model_type, parent, names):
    fused, down = LAYER + "mlp.experts.gate_up_proj", LAYER + "mlp.experts.down_proj"
    router = LAYER + "mlp.gate.weight"
    shapes = {fused: (2, 96, 64), down: (2, 64, 48), router: (2, 64), "lm_head.weight": (100, 64)}
    source = float_model(tmp_path, shapes, model_type=model_type, tie_word_embeddings=False)
    written = write(tmp_path)
    for expert in range(2):
        parts = (*np.split(source[fused][expert], 2), source[down][expert])
        for name, weights in zip(names, parts, strict=True):
            assert_holds(written, f"{LAYER}{parent}.experts.{expert}.{name}", weights)
    assert written[f"{LAYER}{parent}.gate.weight"].dtype == np.float16
    assert written[f"{LAYER}{parent}.gate.weight"] == pytest.approx(source[router], abs=1e-6)
    assert_holds(written, "lm_head", source["lm_head.weight"], 0.02)


def test_phi3_is_split(tmp_path):
    qkv, gate_up = LAYER + "self_attn.qkv_proj.weight", LAYER + "mlp.gate_up_proj.weight"
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    source = float_model(tmp_path, {qkv: (128, 64), gate_up: (80, 64)}, model_type="phi3", **heads)
    written = write(tmp_path)
    for part, weights in zip("qkv", np.split(source[qkv], [64, 96]), strict=True):
        assert_holds(written, f"{LAYER}self_attn.{part}_proj", weights)
    for part, weights in zip(("gate", "up"), np.split(source[gate_up], 2), strict=True):
        assert_holds(written, f"{LAYER}mlp.{part}_proj", weights)


def test_olmo_hybrid_is_fused(tmp_path, monkeypatch):
    monkeypatch.setattr(exl3_encoder, "_STRIPE_WEIGHTS", 1)  # stripes that cut across the parts
    at = LAYER + "linear_attn."
    shapes = {at + "a_proj.weight": (2, 64), at + "A_log": (2,)}
    for part, size in {"v": 180, "k": 90, "q": 90}.items():
        shapes |= {f"{at}{part}_proj.weight": (size, 64), f"{at}{part}_conv1d.weight": (size, 1, 4)}
    source = float_model(tmp_path, shapes, model_type="olmo_hybrid")
    written = write(tmp_path)
    weights, filters = (
        np.concatenate([source[f"{at}{part}_{kind}.weight"] for part in "qkv"])
        for kind in ("proj", "conv1d")
    )
    assert_holds(written, at + "in_proj_qkv", weights)
    assert np.array_equal(written[at + "None.weight"], filters)
    assert written[at + "a_proj.weight"].dtype == np.float16
    modules = {name.removeprefix(at).split(".")[0] for name in written if name.startswith(at)}
    assert modules == {"in_proj_qkv", "None", "a_proj", "A_log"}


@pytest.mark.parametrize(
    ("model_type", "name", "shape"),
    [
        ("gpt2", "transformer.h.0.attn.c_attn.weight", (64, 192)),
        ("gpt_oss", LAYER + "mlp.experts.gate_up_proj", (2, 64, 96)),
        ("deepseek_v3", LAYER + "self_attn.kv_b_proj.weight", (64, 64)),
        ("qwen3_5", LAYER + "linear_attn.conv1d.weight", (64, 4, 1)),  # as MLX rearranges it
        ("mimo_v2_flash", LAYER + "self_attn.o_proj.weight", (64, 64)),
    ],
)
def test_other_architectures_are_refused_by_name(tmp_path, model_type, name, shape):
    shapes = {LAYER + "self_attn.q_proj.weight": (64, 64), name: shape}
    float_model(tmp_path, shapes, model_type=model_type)
    with pytest.raises(UnsupportedError, match=f"is a {model_type} model, which mlxq cannot write"):
        write(tmp_path)
    assert os.listdir(tmp_path) == ["float"]


def test_nan_is_refused(tmp_path):
    float_model(tmp_path, {LAYER + "mlp.up_proj.weight": np.full((8, 64), np.nan, np.float32)})
    with pytest.raises(CheckpointError, match=r"up_proj.*NaN"):
        write(tmp_path)


def test_a_missing_compiler_is_explained(tmp_path, monkeypatch):
    float_model(tmp_path, {LAYER + "mlp.up_proj.weight": (8, 64)})
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BackendError, match="xcode-select"):
        write(tmp_path)


def test_the_command_gives_the_same_bytes_whatever_the_threads_and_instructions(tmp_path):
    float_model(tmp_path, {LAYER + "mlp.up_proj.weight": (256, 64)})
    files = []
    for threads, flags in (("1", {}), ("3", {"MLXQ_CPU_FLAGS": "-DPORTABLE"})):
        command = [sys.executable, "-m", "mlxq", "quantize", "--model", tmp_path / "float"]
        command += ["--format=exl3", "--bits=2.5", "--head-bits=5", "--output", tmp_path / threads]
        env = os.environ | flags | {"MLXQ_THREADS": threads}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "100%" in done.stderr
        files.append(tmp_path / threads / "model.safetensors")
    assert files[0].read_bytes() == files[1].read_bytes()
    written = load_file(files[0])
    assert written[LAYER + "mlp.up_proj.trellis"].shape == (8, 16, 40)
    assert written["lm_head.trellis"].shape == (8, 8, 80)
