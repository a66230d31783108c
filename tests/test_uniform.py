"""Uniform int8: roles under other names, the guard, and the writer."""

import numpy as np
import pytest

import mlxq
from mlxq.writers import uniform
from mlxq.writers.quantize import quantize
from mlxq.writers.settings import Settings
from support.folders import (
    assert_same_logits,
    copy_of,
    edit_json,
    edit_tensors,
    logits,
    read_tensors,
    relative_error,
)
from support.models import IDS, assert_runs_like, float_model, write_model

NAME, LAYER = "uniform-llama", "model.layers.0.mlp.up_proj"


def with_layer(tmp_path, make):
    """`make(codes, scale, zero)` gives the layer's new tensors."""

    def edit(tensors):
        old = (tensors.pop(f"{LAYER}.weight{end}") for end in ("", "_scale", "_zero_point"))
        tensors |= {f"{LAYER}.{name}": np.asarray(value) for name, value in make(*old).items()}

    edit_tensors(folder := copy_of(NAME, tmp_path), edit)
    return folder


def unsigned(codes):
    return (codes.astype(np.int16) + 128).astype(np.uint8)


@pytest.mark.parametrize(
    "make",
    [
        lambda q, s, z: {
            "qweight": unsigned(q).reshape(-1),
            "scale": s[None],
            "zp": np.float32(z + 128),
        },
        lambda q, s, z: {"quantized_weight": q, "scales": np.full((len(q), 1), s), "zero": z},
        lambda q, s, z: {"weight": q.reshape(len(q), -1, 64), "scale": s, "zero_point": z},
    ],
)
def test_tensors_are_found_by_role(tmp_path, make):
    assert_same_logits(with_layer(tmp_path, make), NAME)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda q, s, z: {"weight": q, "zero_point": z}, "no tensors that could be its scale"),
        (lambda q, s, z: {"weight": unsigned(q), "scale": s}, "its zero point"),
        (lambda q, s, z: {"a": q, "b": q, "scale": s}, "2 tensors that could be its codes"),
        (lambda q, s, z: {"weight": q, "scale": s, "bits": z}, "no known role"),
        (lambda q, s, z: {"weight": unsigned(q), "scale": s, "zero": z}, "does not follow"),
        (lambda q, s, z: {"weight": unsigned(q), "scale": s, "zero": -128 * s}, "does not follow"),
    ],
)
def test_a_refusal_reports_what_was_found(tmp_path, make, cause):
    found = rf"Found: .*{LAYER}\.\w+ \([IU]8 \[512, 256\]\)"
    with pytest.raises(mlxq.MlxqError, match=f"{LAYER}.*{cause}.*{found}"):
        mlxq.load(with_layer(tmp_path, make))


def test_transposed_codes_are_refused(tmp_path):
    with pytest.raises(mlxq.MlxqError, match=r"should have the shape \[512, 256\]"):
        mlxq.load(with_layer(tmp_path, lambda q, s, z: {"weight": q.T, "scale": s, "zp": z}))


@pytest.mark.parametrize("settings", [..., {"quant_method": "custom"}, {"bits": 8}])
def test_unsigned_codes_under_gptqs_names_whatever_the_config_says(tmp_path, settings):
    def edit(tensors):
        for module in [key[:-13] for key in tensors if key.endswith(".weight_scale")]:
            tensors[f"{module}.qweight"] = unsigned(tensors.pop(f"{module}.weight"))
            tensors[f"{module}.scales"] = tensors.pop(f"{module}.weight_scale")
            zero = tensors.pop(f"{module}.weight_zero_point")
            tensors[f"{module}.qzeros"] = np.asarray(np.float32(zero) + 128)

    edit_tensors(folder := copy_of(NAME, tmp_path), edit)
    edit_json(folder / "config.json", quantization_config=settings)
    assert_same_logits(folder, NAME)


def test_listed_layers_that_are_never_run(tmp_path):
    config, floats = float_model("llama")
    quantize(
        str(write_model(tmp_path / "float", config, floats)),
        "uniform-int8",
        tmp_path / "text",
        None,
        Settings(),
    )
    unused = ("vision_tower.blocks.0.qkv", "mtp.fc", "model.layers.1.eh_proj")
    floats |= {f"{module}.weight": floats[f"{LAYER}.weight"] for module in unused}
    quantize(
        str(write_model(tmp_path / "more", config, floats)),
        "uniform-int8",
        tmp_path / "all",
        None,
        Settings(),
    )
    text, everything = (logits(mlxq.load(tmp_path / name)[0], IDS) for name in ("text", "all"))
    np.testing.assert_array_equal(everything, text)


def test_other_widths_are_refused(tmp_path):
    edit_json((folder := copy_of(NAME, tmp_path)) / "quantization_config.json", uniform_bits=4)
    with pytest.raises(mlxq.MlxqError, match="4 bits"):
        mlxq.load(folder)


def test_the_worked_values_are_written():
    scale, zero = uniform.scale_and_zero(-1, 1.55)
    assert (scale, zero) == (pytest.approx(0.01), -28)
    codes = uniform.quantize(np.float32([-1, 0, 0.5, 1.55]), scale, zero)
    assert codes.tolist() == [-128, -28, 22, 127]


@pytest.mark.parametrize("architecture", ["qwen2", "mixtral", "gpt2"])
def test_a_written_model_decodes_by_the_formats_rules(tmp_path, architecture, backend):
    config, floats = float_model(architecture)
    source = write_model(tmp_path / "float", config, floats)
    quantize(str(source), "uniform-int8", output := tmp_path / "model", None, Settings())
    stored = read_tensors(output / "model.safetensors")
    modules = [name.removesuffix(".scale") for name in stored if name.endswith(".scale")]
    assert len(modules) >= 4
    for module in modules:
        codes, zero = stored[module + ".weight_quantized"], stored[module + ".zero_point"]
        exact = (codes - zero) * stored[module + ".scale"]
        exact = exact.T if architecture == "gpt2" else exact
        assert relative_error(exact, floats[module + ".weight"]) < 0.012
        floats[module + ".weight"] = exact
    assert_runs_like(output, config, floats, backend)
