"""Integer codes whose scales are quantized too, as in GGUF's K-quants.

2, 4 and 5 bits   w = scale * step * code - floor_scale * floor
3 and 6 bits      w = scale * step * (code - 2 ** (bits - 1))

codes    uint32  [rows, columns * bits / 32]   in the planes of `planes.py`
steps    uint16  [rows, columns / 32]          two bytes for each 32 columns:
             4 and 5 bits   the step, then the floor
             2 bits         a byte for each 16 columns: step | floor << 4
             3 and 6 bits   a signed step for each 16 columns
scales   float16 [rows, columns / 256 * n]     the scale, then the floor_scale if there is one
"""

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx

from mlxq.schemes import planes
from mlxq.schemes.base import Encoding

BIT_WIDTHS = (2, 3, 4, 5, 6)
SUPER_BLOCK = 256


@dataclass(frozen=True)
class SuperBlocks(Encoding):
    bits: int

    @property
    def code_bits(self) -> int:
        return self.bits

    @property
    def label(self) -> str:
        return f"super-block {self.bits}-bit"

    @property
    def group(self) -> int:
        """The columns that share a step."""
        return 32 if self.bits in (4, 5) else 16

    @property
    def has_floors(self) -> bool:
        return self.bits in (2, 4, 5)

    def decode(self, arrays: Mapping[str, mx.array], columns: int) -> mx.array:
        blocks = (arrays["codes"].shape[0], columns // SUPER_BLOCK)
        codes = planes.unpack_on_device(arrays["codes"], self.bits).astype(mx.float32)
        codes = codes.reshape(*blocks, -1, self.group)
        data = arrays["steps"].view(mx.uint8).reshape(*blocks, 16, 1)
        scales = arrays["scales"].astype(mx.float32).reshape(*blocks, -1, 1)
        if not self.has_floors:
            return (scales * data.view(mx.int8) * (codes - (1 << self.bits - 1))).flatten(1)
        steps, floors = (
            (data & 0xF, data >> 4) if self.bits == 2 else (data[:, :, 0::2], data[:, :, 1::2])
        )
        return (scales[:, :, :1] * steps * codes - scales[:, :, 1:] * floors).flatten(1)
