"""MLX's own checkpoints: `M.weight` (uint32 words), `M.scales` and, if they are affine, `M.biases`.

    affine   w = code * scale + bias
    floats   w = value(code) * value(scale), with a byte for each scale
             nvfp4 experts may have `M.global_scale` too, which multiplies by itself / (448 * 6)

Affine shapes give only bits * group. The config suggests how that divides, and the width that the
model asks for settles it.
"""

from dataclasses import replace
from typing import Any

from mlxq.checkpoint.folder import Checkpoint
from mlxq.checkpoint.tensors import Tensor
from mlxq.formats.base import Contents, Format, Source, require_floats, take_companion
from mlxq.formats.float_codes import e2m1_source, e4m3_source, global_factors, matrix_shape
from mlxq.formats.grids import grid_of
from mlxq.schemes.affine import BIT_WIDTHS, Affine, affine_matrix
from mlxq.schemes.base import Matrix

_GROUPS = (32, 64, 128)
# By the words in a group: nvfp4, mxfp4 and mxfp8, as bits and the type of their scales.
_FLOAT_MODES = {2: (4, "F8_E4M3"), 4: (4, "F8_E8M0"), 8: (8, "F8_E8M0")}
_LARGEST_NVFP4 = 448 * 6


def _is_codes(tensor: Tensor) -> bool:
    return tensor.dtype == "U32" and tensor.name.endswith(".weight")


def _recognises(checkpoint: Checkpoint) -> bool:
    return any(map(_is_codes, checkpoint.tensors.values()))


def _read(checkpoint: Checkpoint) -> Contents:
    contents = Contents(checkpoint.config, plain=dict(checkpoint.tensors))
    settings = checkpoint.config.get("quantization")
    if not isinstance(settings, dict):
        settings = checkpoint.quantization_config
    for codes in filter(_is_codes, checkpoint.tensors.values()):
        module = codes.name.removesuffix(".weight")
        del contents.plain[codes.name]
        scales = take_companion(contents.plain, f"{module}.scales", codes, "scales")
        if scales.dtype == "U8":
            contents.packed[codes.name] = _float_source(codes, scales, contents.plain)
            continue
        biases = take_companion(contents.plain, f"{module}.biases", codes, "biases")
        own = settings.get(module)
        stated = (own if isinstance(own, dict) else settings).get("bits")
        contents.packed[codes.name] = _source(codes, scales, biases, stated)
    return contents


def _float_source(codes: Tensor, scales: Tensor, tensors: dict[str, Tensor]) -> Source:
    *rows, words = matrix_shape(codes)
    for per_group, (bits, scale_type) in _FLOAT_MODES.items():
        if scales.shape == (*rows, words / per_group):
            shape = matrix_shape(codes, 32 // bits)
            grid = grid_of(replace(scales, dtype=scale_type), codes, shape, ())
            if bits == 8:
                return e4m3_source(codes, shape, grid)
            name = codes.name.removesuffix("weight") + "global_scale"
            if scale_type != "F8_E4M3" or name not in tensors:
                return e2m1_source(codes, shape, grid)
            largest = grid_of(tensors.pop(name), codes, shape, ())
            factors = global_factors(largest, lambda stored: stored / _LARGEST_NVFP4)
            return e2m1_source(codes, shape, grid, factors)
    raise scales.damaged(f"fits {codes} in none of the modes mxfp4, mxfp8 and nvfp4")


def _source(codes: Tensor, scales: Tensor, biases: Tensor, stated_bits: Any) -> Source:
    if len(codes.shape) < 2 or not codes.size:
        raise codes.damaged("is not a matrix")
    groups = scales.shape[-1] if scales.shape else 0
    for tensor in (scales, biases):
        require_floats(tensor, (*codes.shape[:-1], groups), codes)
    if biases.dtype != scales.dtype:
        raise biases.damaged(f"should have the type of {scales}")
    readings = {
        groups * group: Affine(bits, group)
        for bits in BIT_WIDTHS
        for group in _GROUPS
        if groups * group * bits == codes.shape[-1] * 32
    }
    if not readings:
        raise scales.damaged(f"fits {codes} at no bit width and group size")

    def with_columns(columns: int) -> Source | None:
        if columns not in readings:
            return None

        def read(start: int, stop: int) -> Matrix:
            parts = {"codes": codes, "scales": scales, "biases": biases}
            arrays = {name: tensor.read_rows(start, stop) for name, tensor in parts.items()}
            return affine_matrix(readings[columns], columns, arrays)

        nbytes = codes.nbytes + scales.nbytes + biases.nbytes
        return Source(codes, (*codes.shape[:-1], columns), nbytes, read, with_columns=with_columns)

    source = with_columns(min(readings, key=lambda width: readings[width].bits != stated_bits))
    assert source is not None
    return source


FORMAT = Format(
    "mlx",
    "MLX",
    _recognises,
    _read,
    reads="affine at 2 to 8 bits; mxfp4, mxfp8 and nvfp4",
    verified="mlx-lm 0.32.2",
)
