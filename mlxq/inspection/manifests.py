"""What a quantizer's manifest says without its weights. Its contents identify it, not its name."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxq.checkpoint.folder import Checkpoint
from mlxq.checkpoint.jsonfile import read_json
from mlxq.checkpoint.tensors import stored_bytes
from mlxq.errors import FETCH_AGAIN, CheckpointError, brief
from mlxq.formats import gptq_settings, jq4, paddle, uniform
from mlxq.formats.registry import FORMATS
from mlxq.inspection.names import compact
from mlxq.inspection.producers import producer
from mlxq.inspection.report import Entry, Report, new_report, summary
from mlxq.schemes.affine import Affine
from mlxq.schemes.trellis import RING, TILE, Trellis, TrellisRows

Manifest = dict[str, Any]

DELIVERANCE = "deliverance-quantization.json"
# In a folder, the first of these that is a manifest is read.
FILES = (
    DELIVERANCE,
    paddle.SCALES_FILE,
    uniform.MANIFEST,
    "quantize_config.json",
    "quant_config.json",
    "config.json",
)
_TYPE_NAMES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_RULE_KEYS = ("bits", "group_size", "sym", "data_type", "desc_act", "mode")


def type_label(dtype: str) -> str:
    return _TYPE_NAMES.get(dtype, dtype)


def describe_manifest(path: Path, source: str) -> Report | None:
    """None if `path` holds some other JSON."""
    stored = read_json(path)
    manifest = Checkpoint(path.parent, stored, {}).quantization_config or stored
    if (found := _reader(manifest) or _reader(stored)) is None:
        return None
    name, read = found
    try:
        details = read(manifest)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} is a damaged {name} manifest: {brief(error)}. {FETCH_AGAIN}"
        ) from error
    architecture = stored.get("model_type")
    return new_report("manifest", source) | {
        "format": name,
        "format_title": next(entry.title for entry in FORMATS if entry.name == name),
        "producer": producer(name, manifest),
        "architecture": architecture if isinstance(architecture, str) else None,
        **details,
    }


def _reader(manifest: Manifest) -> tuple[str, Callable[[Manifest], Report]] | None:
    method = str(manifest.get("quant_method") or "").lower()
    if "tensorTransforms" in manifest:
        return "jq4", _jq4
    if str(manifest.get("quantization_method")).lower() == "uniform":
        return "uniform-int8", _uniform
    if any(key.endswith(".weight_quanter") for key in manifest):
        return "paddle", _paddle
    if method == "exl3":
        return "exl3", _exl3 if "tensor_storage" in manifest else _exl3_rules
    if family := gptq_settings.family_in(manifest):
        return family, _rules
    if any(entry.name == method for entry in FORMATS):
        return method, lambda _: {}
    if isinstance(manifest.get("quantization"), dict):
        return "mlx", _mlx_rules
    return None


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**60:
        raise ValueError(f"{value!r:.40} is not a size")
    return value


def _shape(value: Any) -> tuple[int, ...]:
    shape = tuple(map(_count, value))
    _count(math.prod(shape))
    return shape


def _unquantized(name: str, label: str, shape: tuple[int, ...], nbytes: int) -> Entry:
    size = math.prod(shape)
    is_matrix = sum(length > 1 for length in shape) > 1
    return Entry(name, label, False, 8 * nbytes // max(size, 1), size, nbytes, is_matrix)


def _jq4(manifest: Manifest) -> Report:
    entries = []
    for item in manifest["tensorTransforms"]:
        dtype, shape = item["outputDType"], _shape(item["outputShape"])
        entry = _unquantized(item["name"], type_label(dtype), shape, stored_bytes(dtype, shape))
        if dtype in ("Q4", "I8"):
            label = Affine(4 if dtype == "Q4" else 8, jq4.BLOCK).label
            nbytes = stored_bytes(dtype, shape) + 4 * math.prod(shape) // jq4.BLOCK
            entry = replace(entry, encoding=label, quantized=True, nbytes=nbytes)
        entries.append(entry)
    return summary(entries)


def _uniform(manifest: Manifest) -> Report:
    """It lists only the quantized layers, whose one scale and zero point are too few to count."""
    entries = []
    for name, layer in manifest["quantized_layers"].items():
        size = math.prod(_shape(layer["original_shape"]))
        bits = _count(layer.get("bits", manifest.get("uniform_bits", 8)))
        entries.append(Entry(name, Affine(bits, size).label, True, bits, size, size * bits // 8))
    return summary(entries, is_whole_model=False)


def _paddle(manifest: Manifest) -> Report:
    """Only the weights' values tell FP8 from integers."""
    entries, unscaled = [], []
    for key, scales in manifest.items():
        name, first, depth = key.removesuffix(".weight_quanter").removesuffix(".layer"), scales, 0
        while isinstance(first, list):
            first, depth = first[0], depth + (len(first) > 1 or isinstance(first[0], list))
        if name == key or not isinstance(first, int | float):
            raise ValueError(f"{key} does not hold a weight's scales")
        if first == -1:
            unscaled.append(Entry(name, "float", False))
        else:
            unit = ("tensor", "output", "group")[depth]
            entries.append(Entry(name, f"FP8, int8 or int4, with a scale for each {unit}", True))
    return summary(entries + unscaled, is_whole_model=False)


def _exl3(manifest: Manifest) -> Report:
    modules = manifest["tensor_storage"].items()
    return summary(
        [e for name, item in modules for e in _exl3_module(name, item["stored_tensors"])]
    )


def _exl3_module(module: str, stored: dict[str, Any]) -> Iterator[Entry]:
    roles = {name.rpartition(".")[2]: tensor for name, tensor in stored.items()}
    for name, tensor in stored.items():
        if "trellis" not in roles or name.endswith(".bias"):
            label = str(tensor["dtype"]).removeprefix("torch.")
            yield _unquantized(name, label, _shape(tensor["shape"]), _count(tensor["n_bytes"]))
    if "trellis" not in roles:
        return
    *sides, words = _shape(roles["trellis"]["shape"])
    encoding: Trellis | TrellisRows
    if len(sides) == 1:
        groups = _shape(roles["signs"]["shape"])[0]
        encoding, size = TrellisRows((words // groups - 1) // 16), sides[0] * groups * RING
    else:
        codebook = next((name for name in ("mcg", "mul1") if name in roles), "3inst")
        encoding, size = Trellis(words, codebook), math.prod(sides) * TILE**2
    nbytes = sum(_count(tensor["n_bytes"]) for role, tensor in roles.items() if role != "bias")
    yield Entry(module, encoding.label, True, encoding.code_bits, size, nbytes)


def _exl3_rules(manifest: Manifest) -> Report:
    """What config.json keeps of the manifest: an average, and the head's bits."""
    head = {"lm_head": {"bits": manifest["head_bits"]}} if "head_bits" in manifest else {}
    return _rules({"bits": manifest.get("bits"), "extra_config": head})


def _mlx_rules(config: Manifest) -> Report:
    settings = config["quantization"]
    layers = {
        name: entry or {"bits": 16}
        for name, entry in settings.items()
        if isinstance(entry, dict) or entry is False
    }
    return _rules(settings | {"extra_config": layers})


def _rules(manifest: Manifest) -> Report:
    """AutoRound, GPTQ and AWQ give a default, and overrides by a layer's name or by a pattern."""
    groups: dict[str, tuple[Manifest, list[str]]] = {}
    stated = {key: {"bits": 16} for key in manifest.get("modules_to_not_convert") or ()}
    stated |= manifest.get("extra_config") or manifest.get("dynamic") or {}
    for key, entry in stated.items():
        settings = {"bits": 16} if key.startswith("-:") else _settings(entry)
        groups.setdefault(repr(settings), (settings, []))[1].append(key)
    overrides = [
        {
            "settings": settings,
            "count": len(keys),
            "names": compact(filter(_is_name, keys)),
            "patterns": [key for key in keys if not _is_name(key)],
        }
        for settings, keys in groups.values()
    ]
    default = _settings(gptq_settings.in_usual_words(manifest))
    return {"rules": {"default": default, "overrides": overrides}}


def _settings(entry: Manifest) -> Manifest:
    settings = {key: entry[key] for key in _RULE_KEYS if entry.get(key) is not None}
    for key, value in settings.items():
        if not (isinstance(value, str | int) or math.isfinite(value)):
            raise ValueError(f"{key} is {value}")
    return settings


def _is_name(key: str) -> bool:
    return all(part.replace("_", "").isalnum() for part in key.split("."))
