"""Scales for groups of columns, shared by the small-float and codebook schemes.

    scales         [rows, groups]         floats, or a byte each of another kind
    outer_scales   float [rows, groups]   optional: a second factor, for wider groups

Kernels rely on groups being multiples of 16 columns. The last of a row may be partial.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import mlx.core as mx
import numpy as np

from mlxq.arrays import HostArray, narrowed

WHOLE_ROW = 0
LEAST_GROUP = 16
OUTER = "outer_scales"


class ScaleKind(IntEnum):
    """Numbered as in cpu/scales.h and metal/scales.h."""

    FLOAT = 0
    E8M0 = 1  # 2 ** (byte - 127)
    E4M3 = 2  # never NaN
    INT8 = 3


@dataclass(frozen=True)
class Scaling:
    group: int = WHOLE_ROW
    kind: ScaleKind = ScaleKind.FLOAT
    outer_group: int = WHOLE_ROW

    def apply(self, values: mx.array, arrays: Mapping[str, mx.array]) -> mx.array:
        scales = _spread(self._values(arrays["scales"]), self.group, values.shape[1])
        if OUTER in arrays:
            outer = arrays[OUTER].astype(mx.float32)
            scales = scales * _spread(outer, self.outer_group, values.shape[1])
        return values * scales

    def covering(self, scales: HostArray, columns: int) -> HostArray:
        """`scales`, with the last repeated for any group that padding has added."""
        missing = -(-columns // (self.group or columns)) - scales.shape[1]
        return np.pad(scales, [(0, 0), (0, missing)], mode="edge") if missing else scales

    def _values(self, scales: mx.array) -> mx.array:
        match self.kind:
            case ScaleKind.E8M0:
                return mx.maximum(scales.astype(mx.uint32) << 23, 1 << 22).view(mx.float32)
            case ScaleKind.E4M3:
                return mx.from_fp8(scales, mx.float32)
            case ScaleKind.INT8:
                return scales.view(mx.int8).astype(mx.float32)
        return scales.astype(mx.float32)


def compact_scales(arrays: dict[str, HostArray]) -> dict[str, HostArray]:
    return {name: narrowed(array) for name, array in arrays.items()}


def _spread(scales: mx.array, group: int, columns: int) -> mx.array:
    return mx.repeat(scales, group, axis=1)[:, :columns] if group else scales
