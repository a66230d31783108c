"""8-bit floats with a scale for each row: w = e4m3(code) * scale.

    codes    uint32 [rows, columns / 4]   a byte each, lowest first; never NaN (0x7F, 0xFF)
    scales   float  [rows, 1]

Kernels rely on `columns` being a multiple of 32.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxq.arrays import HostArray
from mlxq.schemes.base import Encoding, Matrix


@dataclass(frozen=True)
class SmallFloat(Encoding):
    def decode(self, arrays: Mapping[str, mx.array], columns: int) -> mx.array:
        values = mx.from_fp8(arrays["codes"].view(mx.uint8), mx.float32)
        return values * arrays["scales"].astype(mx.float32)


def small_float_matrix(codes: HostArray, scales: HostArray) -> Matrix:
    """From `[rows, inputs]` bytes."""
    if spare := -codes.shape[1] % 32:
        codes = np.pad(codes, [(0, 0), (0, spare)])
    words = np.ascontiguousarray(codes).view(np.uint32)
    return Matrix(SmallFloat(), codes.shape[1], {"codes": words, "scales": scales})
