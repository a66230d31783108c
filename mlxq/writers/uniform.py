"""Uniform int8, by min-max rounding; `mlxq/formats/uniform.py` has the layout.

The producer's tensor names are unknown, so these are a guess that only mlxq is known to read.
"""

import numpy as np

from mlxq.arrays import HostArray
from mlxq.errors import UnsupportedError
from mlxq.formats.uniform import MANIFEST
from mlxq.writers.base import Job, finite_floats, stripes
from mlxq.writers.linears import Linear, split_linears
from mlxq.writers.output import write_json
from mlxq.writers.shards import ShardWriter


def scale_and_zero(low: float, high: float) -> tuple[np.float32, np.float32]:
    """What maps `low` to -128 and `high` to 127."""
    scale = (np.float32(high) - np.float32(low)) / np.float32(255)
    scale = scale or np.float32(abs(high) or 1)  # all values are the same
    return scale, np.rint(np.float32(-128) - np.float32(low) / scale)


def quantize(values: HostArray, scale: np.float32, zero: np.float32) -> HostArray:
    return np.asarray(np.clip(np.rint(values / scale) + zero, -128, 127), np.int8)


def write(job: Job) -> None:
    linears, others = split_linears(job.source)
    shards = ShardWriter(job.folder)
    entries = {}
    for linear in linears:
        if linear.role == "router":
            others += linear.stored_tensors()
            continue
        _write_linear(shards, linear, job)
        rows, columns = linear.weight.shape
        entries[linear.module] = {
            "bits": 8,
            "in_features": columns,
            "out_features": rows,
            "has_bias": linear.bias is not None,
            "original_shape": [rows, columns],
        }
    if not entries:
        raise UnsupportedError(f"{job.source.folder} has no linear layers. Give a language model.")
    for tensor in others:
        shards.add(tensor.name, tensor.read())
        job.advance(tensor.nbytes)
    shards.close()

    original = sum(tensor.nbytes for tensor in job.source.tensors.values()) / 2**20
    compressed = sum(path.stat().st_size for path in job.folder.glob("*.safetensors")) / 2**20
    vision = sum("vision" in module for module in entries)
    manifest = {
        "format_version": "1.0",
        "quantization_method": "uniform",
        "uniform_bits": 8,
        "quantized_layers": entries,
        "stats": {
            "original_size_mb": original,
            "compressed_size_mb": compressed,
            "compression_ratio": original / compressed,
            "vision_layers": vision,
            "language_layers": len(entries) - vision,
            "total_quantized": len(entries),
        },
    }
    write_json(job.folder / MANIFEST, manifest)


def _write_linear(shards: ShardWriter, linear: Linear, job: Job) -> None:
    weight = linear.weight
    floats = (finite_floats(stripe, weight) for stripe in stripes(weight))
    lows, highs = zip(*((values.min(), values.max()) for values in floats), strict=True)
    scale, zero = scale_and_zero(min(lows), max(highs))
    codes = [quantize(stripe.astype(np.float32), scale, zero) for stripe in stripes(weight)]
    shards.add(f"{linear.module}.weight_quantized", np.concatenate(codes))
    shards.add(f"{linear.module}.scale", np.asarray(scale))
    shards.add(f"{linear.module}.zero_point", np.asarray(zero))
    if linear.bias:
        shards.add(linear.bias.name, linear.bias.read())
    job.advance(linear.nbytes)
