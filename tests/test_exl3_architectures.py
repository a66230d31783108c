"""EXL3 under each architecture's names and padding.

The oracle is the float model with the decoded weights, which test_architectures.py holds to the
logits of transformers.
"""

import re

import mlx.core as mx
import numpy as np
import pytest

from architectures.weights import TOKENS
from mlxq.errors import CheckpointError
from mlxq.model.layers import PackedLayer
from mlxq.schemes.trellis import Trellis
from support.folders import relative_error
from test_architectures import Case
from test_exl3 import random_linear

QUANTIZED = re.compile(
    r"(\.([qkvog]|gate|up|down|out)_proj|\.in_proj_(qkv|qkvz|z)|\.w[123]|lm_head"
    r"|\.(qkv|attn\.proj|linear_fc\d|fc))\.weight"
)


def pack(case):
    """Makes `case` an EXL3 model; returns its float twin's weights."""
    rng, floats = np.random.default_rng(7), dict(case.weights)
    for name in filter(QUANTIZED.search, list(floats)):
        module = name.removesuffix(".weight")
        parts, floats[name] = random_linear(rng, module, case.weights.pop(name).shape)
        case.weights |= parts
        if (bias := floats.get(f"{module}.bias")) is not None:
            floats[f"{module}.bias"] = np.float32(np.float16(bias))
            case.weights[f"{module}.bias"] = np.pad(np.float16(bias), (0, -len(bias) % 128))
    return floats


def assert_like_twin(case, floats, backend="cpu", **changes):
    """`changes` are to the EXL3 model's config alone."""
    config, tensors, case.weights = case.config, case.weights, floats
    expected = case.load()(mx.array([TOKENS]))
    case.config = config | {"quantization_config": {"quant_method": "exl3"}} | changes
    case.weights = tensors
    model = case.load(backend)
    assert relative_error(model(mx.array([TOKENS])), expected) < 1e-4
    return model


def trellis_bytes(model):
    layers = [layer for layer in model.modules() if isinstance(layer, PackedLayer)]
    return sum(x.codes.nbytes for x in layers if isinstance(x.product.weight.encoding, Trellis))


def split_gpt_oss_experts(weights):
    for key in [key for key in weights if ".experts." in key]:
        prefix, _, name = key.rpartition(".")
        role = "bias" if name.endswith("bias") else "weight"
        for index, expert in enumerate(weights.pop(key)):
            rows = expert.T
            parts = {"down": rows} if "down" in name else {"gate": rows[::2], "up": rows[1::2]}
            weights |= {f"{prefix}.{index}.{p}_proj.{role}": v for p, v in parts.items()}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    "name", ["gpt_oss", "mixtral-yarn", "qwen3_5_moe", "qwen3_5_text", "qwen3_next"]
)
def test_every_trellis_is_used_and_stays_packed(tmp_path, name, backend):
    case = Case(name, tmp_path)
    if name == "gpt_oss":
        split_gpt_oss_experts(case.weights)
    model = assert_like_twin(case, pack(case), backend)
    assert trellis_bytes(model) == sum(
        words.nbytes
        for key, words in case.weights.items()
        if key.endswith(".trellis") and "visual" not in key
    )


@pytest.mark.parametrize("outer", [True, False])
def test_dense_qwen3_5_with_a_nested_tied_config_and_mtp(tmp_path, outer):
    case = Case("qwen3_5_text", tmp_path)
    text = case.config
    case.config = {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": False}
    case.weights = {
        key.replace("model.", "model.language_model."): value for key, value in case.weights.items()
    }
    for name in ("mtp.fc", "mtp.layers.0.mlp.up_proj", "model.visual.blocks.0.attn.qkv"):
        case.weights[f"{name}.weight"] = np.ones((64, 128), np.float32)
    case.weights["mtp.norm.weight"] = np.ones(64, np.float32)
    tied = text | {"tie_word_embeddings": True}
    assert_like_twin(case, pack(case), text_config=tied, tie_word_embeddings=outer)


def test_a_padded_head_that_was_left_at_16_bits(tmp_path):
    case = Case("mistral", tmp_path)
    floats = pack(case)
    head = np.float16(floats["lm_head.weight"])
    floats["lm_head.weight"] = np.float32(head)
    case.weights = {key: value for key, value in case.weights.items() if "lm_head" not in key}
    case.weights["lm_head.weight"] = np.pad(head, (0, 64))
    assert_like_twin(case, floats)


def sliced_case(tmp_path):
    case, rng = Case("mistral", tmp_path), np.random.default_rng(8)
    case.config["intermediate_size"] = 128 + 128 + 96
    mlps = [name for name in case.weights if ".mlp." in name]
    case.weights = {key: value for key, value in case.weights.items() if key not in mlps}
    floats = pack(case)
    for name in mlps:
        axis, pieces = int("down" in name), []
        for index, size in enumerate((128, 128, 96)):
            shape = (64, size) if axis else (size, 64)
            parts, exact = random_linear(rng, f"{name[:-7]}.slice.{index}", shape)
            case.weights |= parts
            pieces.append(exact)
        floats[name] = np.concatenate(pieces, axis)
    return case, floats


def test_a_wide_mlp_in_slices(tmp_path, backend):
    assert_like_twin(*sliced_case(tmp_path), backend)


@pytest.mark.parametrize("lost", ["up_proj.slice.0", "up_proj.slice.1", "down_proj.slice.2"])
def test_a_lost_slice_is_noticed(tmp_path, lost):
    case, _ = sliced_case(tmp_path)
    case.weights = {key: value for key, value in case.weights.items() if lost not in key}
    with pytest.raises(CheckpointError, match=lost.partition(".")[0]):
        case.load()
