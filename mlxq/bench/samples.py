"""Random square weights in each scheme, scaled so that a chain of products keeps its size."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx
import numpy as np

from mlxq.arrays import HostArray, host_view, to_mlx
from mlxq.backends.base import Backend
from mlxq.errors import ArgumentError
from mlxq.schemes.affine import BIT_WIDTHS, Affine
from mlxq.schemes.base import Matrix, Weight
from mlxq.schemes.dense import Dense
from mlxq.schemes.small_float import SmallFloat
from mlxq.schemes.trellis import HADAMARD, MULTIPLIERS, Trellis

BASELINE = "affine-4"
# The layout that MLX's own kernels read.
MLX_LAYOUT = "affine-4-biases"


@dataclass(frozen=True)
class Sizes:
    """Matrices of `width` x `width`, enough to fill `total_bytes`, which no cache holds."""

    width: int = 4096
    total_bytes: int = 384 << 20


def _words(width: int, bits: int) -> HostArray:
    return np.random.default_rng(0).integers(0, 2**32, (width, width * bits // 32), np.uint32)


def _signs(*shape: int) -> HostArray:
    return np.random.default_rng(shape).choice(np.array([-1, 1], np.float16), shape)


def affine(bits: int, group: int, offsets: str | None, width: int) -> Matrix:
    """`offsets` is "zeros", "biases", or None for one zero point in the middle."""
    middle, scales = 2 ** (bits - 1), _signs(width, width // group)
    arrays = {"codes": _words(width, bits), "scales": scales}
    if offsets == "zeros":
        arrays["zeros"] = np.full(scales.shape, middle, np.uint8)
    elif offsets == "biases":
        arrays["biases"] = scales * -middle
    return Matrix(Affine(bits, group, 0 if offsets else middle), width, arrays)


def _small_float(width: int) -> Matrix:
    codes = _words(width, 8) & 0xBFBFBFBF | 0x20202020  # neither NaN nor subnormal
    return Matrix(SmallFloat(), width, {"codes": codes, "scales": np.ones((width, 1), np.float32)})


def _trellis(bits: int, codebook: str, width: int) -> Matrix:
    arrays = {"codes": _words(width, bits), "row_scales": _signs(width)}
    return Matrix(Trellis(16 * bits, codebook), width, arrays, {"column_scales": _signs(width)})


def _dense(width: int) -> Matrix:
    return Matrix(Dense(), width, {"codes": _signs(width, width) * np.float16(width**-0.5)})


SCHEMES: dict[str, Callable[[int], Matrix]] = {
    **{f"affine-{bits}": partial(affine, bits, 32, None) for bits in BIT_WIDTHS},
    "affine-4-zeros": partial(affine, 4, 128, "zeros"),
    MLX_LAYOUT: partial(affine, 4, 64, "biases"),
    "e4m3": _small_float,
    **{f"trellis-4-{codebook}": partial(_trellis, 4, codebook) for codebook in MULTIPLIERS},
    "dense-16": _dense,
}


def starting_with(beginnings: Sequence[str], names: Collection[str]) -> list[str]:
    """All of `names`, if there are no `beginnings`."""
    for start in beginnings:
        if not any(name.startswith(start) for name in names):
            raise ArgumentError(f"No scheme is named {start!r}. Use one of {', '.join(names)}.")
    return [name for name in names if name.startswith(tuple(beginnings) or "")]


def copies(matrix: Matrix, backend: Backend, total_bytes: int) -> Iterator[Weight]:
    """At least one. Each has memory of its own, from where a model's weights get theirs."""
    matrix = _with_unit_gain(matrix)
    size = sum(array.nbytes for array in matrix.arrays.values())
    for _ in range(max(-(-total_bytes // size), 1)):
        codes, view = backend.allocate(matrix.arrays["codes"].shape, matrix.arrays["codes"].dtype)
        view[...] = matrix.arrays["codes"]
        yield _weight(matrix, codes)


def inputs(rows: int, width: int, dtype: mx.Dtype) -> mx.array:
    x = mx.random.normal((rows, width), key=mx.random.key(0)).astype(dtype)
    mx.eval(x)
    return x


def weight_bytes(weight: Weight) -> int:
    return sum(array.nbytes for array in (*weight.arrays.values(), *weight.shared.values()))


def _weight(matrix: Matrix, codes: mx.array) -> Weight:
    arrays = {name: codes if name == "codes" else to_mlx(a) for name, a in matrix.arrays.items()}
    shared = {name: to_mlx(array[None]) for name, array in matrix.shared.items()}
    return Weight(matrix.encoding, 1, matrix.columns, matrix.columns, arrays, shared)


def _with_unit_gain(matrix: Matrix) -> Matrix:
    values = host_view(_weight(matrix, to_mlx(matrix.arrays["codes"])).decode(0, HADAMARD))
    # Few enough bits to be exact in every type, which MLX's own product asks of scales.
    gain = np.sqrt(np.mean(np.square(values)) * matrix.columns)
    factor = float(mx.array(1 / gain, mx.bfloat16))
    scaled = {
        name: array * array.dtype.type(factor)
        for name, array in matrix.arrays.items()
        if name in ("scales", "row_scales", "biases")
    }
    return replace(matrix, arrays=matrix.arrays | scaled)
