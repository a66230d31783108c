"""8-bit floats with scales: w = e4m3(code) * scale.

    codes    uint32 [rows, columns / 4]   a byte each, lowest first; never NaN (0x7F, 0xFF)

`scaling.py` has the other arrays. Kernels rely on `columns` being a multiple of 32.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from mlxq.arrays import HostArray
from mlxq.schemes.base import Encoding, Matrix
from mlxq.schemes.scaling import Scaling


@dataclass(frozen=True)
class SmallFloat(Encoding):
    scaling: Scaling = field(default_factory=Scaling)

    @property
    def code_bits(self) -> int:
        return 8

    @property
    def label(self) -> str:
        return "e4m3"

    def decode(self, arrays: Mapping[str, mx.array], columns: int) -> mx.array:
        return self.scaling.apply(mx.from_fp8(arrays["codes"].view(mx.uint8), mx.float32), arrays)


def small_float_matrix(encoding: SmallFloat, codes: HostArray, scales: HostArray) -> Matrix:
    """From `[rows, inputs]` bytes."""
    if spare := -codes.shape[1] % 32:
        codes = np.pad(codes, [(0, 0), (0, spare)])
    words, columns = np.ascontiguousarray(codes).view(np.uint32), codes.shape[1]
    arrays = {"codes": words, "scales": encoding.scaling.covering(scales, columns)}
    return Matrix(encoding, columns, arrays)


def has_nan(e4m3_bytes: HostArray) -> bool:
    """Kernels would read one as 480."""
    return bool(e4m3_bytes.size) and bool(
        e4m3_bytes.max() == 0xFF or e4m3_bytes.view(np.int8).max() == 0x7F
    )
