"""4-bit codes into a table of 16 values: w = table[code] * scale.

    codes    uint32 [rows, columns / 8]   lowest nibble first, as in MLX

`scaling.py` has the other arrays. Kernels rely on `columns` being a multiple of 32.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from mlxq.arrays import HostArray
from mlxq.schemes import bitstream
from mlxq.schemes.base import Encoding, Matrix
from mlxq.schemes.scaling import OUTER, Scaling, compact_scales

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = (*_MAGNITUDES, *(-value for value in _MAGNITUDES))


@dataclass(frozen=True)
class Codebook(Encoding):
    name: str = field(compare=False)
    table: tuple[float, ...]  # finite
    scaling: Scaling

    @property
    def code_bits(self) -> int:
        return 4

    @property
    def label(self) -> str:
        return self.name

    def decode(self, arrays: Mapping[str, mx.array], columns: int) -> mx.array:
        codes = bitstream.unpack_on_device(arrays["codes"], 4)
        return self.scaling.apply(mx.array(self.table, mx.float32)[codes], arrays)

    def compacted(self, arrays: dict[str, HostArray]) -> tuple[Encoding, dict[str, HostArray]]:
        return self, compact_scales(arrays)


def codebook_matrix(
    encoding: Codebook, codes: HostArray, scales: HostArray, outer: HostArray | None = None
) -> Matrix:
    """From `[rows, inputs / 2]` bytes, whose low nibbles are the even inputs."""
    if spare := -codes.shape[1] % 16:
        codes = np.pad(codes, [(0, 0), (0, spare)])
    words, columns = np.ascontiguousarray(codes).view(np.uint32), 2 * codes.shape[1]
    arrays = {"codes": words, "scales": encoding.scaling.covering(scales, columns)}
    return Matrix(encoding, columns, arrays if outer is None else arrays | {OUTER: outer})
