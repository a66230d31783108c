"""ExLlamaV3's trellis: each weight is a hash of 16 sliding bits, between two Hadamard transforms.

    W = diag(row_scales) H Q H diag(column_scales)       H acts on blocks of 128

    codes           uint32, [rows / 16, columns / 16, tile_words / 2] stored as [rows, ...]
    row_scales      float16 [rows]
    column_scales   float16 [columns], shared

A tile of 16 x 16 weights is a ring of bits, each word read from its top. Position p ends at bit
floor((p + 1) * tile_words / 16), and its state is the 16 bits before that.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxq.arrays import HostArray
from mlxq.schemes.base import Encoding

TILE = 16
HADAMARD = 128
RING = 256
# In the order that the kernels number them.
MULTIPLIERS = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}


def codebook_values(states: mx.array, codebook: str) -> mx.array:
    """uint32 states -> float16 values. Each is rounded once, from an exact float32."""
    hashed = states * mx.array(MULTIPLIERS[codebook], mx.uint32)
    if codebook == "mul1":
        byte_sum = hashed[..., None].view(mx.uint8).astype(mx.float32).sum(-1)
        return ((byte_sum + 1024) * (887 / 2**17) - 1329 / 128).astype(mx.float16)
    if codebook == "3inst":
        hashed = hashed + 64248484
    halves = ((hashed & mx.array(0x8FFF8FFF, mx.uint32)) ^ 0x3B603B60)[..., None].view(mx.float16)
    return halves.astype(mx.float32).sum(-1).astype(mx.float16)


def _hadamard(values: mx.array, size: int) -> mx.array:
    blocks = values.reshape(*values.shape[:-1], -1, size)
    return mx.hadamard_transform(blocks).reshape(values.shape)


@functools.cache
def _tile_ends(tile_words: int) -> HostArray:
    """Where each state ends in the ring, for a tile's weights in [output, input] order."""
    position = np.arange(RING)
    row = 2 * (position >> 3 & 3) + (position & 1) + 8 * (position >> 1 & 1)
    column = (position >> 5) + 8 * (position >> 2 & 1)
    return np.asarray((np.argsort(column * TILE + row) + 1) * tile_words // 16)


@dataclass(frozen=True)
class Trellis(Encoding):
    tile_words: int  # 16-bit words, so 16 times the bits a weight
    codebook: str

    row_padding = HADAMARD
    row_block = HADAMARD

    @property
    def code_bits(self) -> float:
        return self.tile_words / 16

    @property
    def label(self) -> str:
        return f"trellis {self.code_bits:g}-bit"

    def inner(self, codes: mx.array, columns: int) -> mx.array:
        """Q as float16 `[rows, columns]`."""
        count = self.tile_words // 2
        tiles = codes.reshape(-1, columns // TILE, count)
        ends = _tile_ends(self.tile_words)
        last = (ends - 1) // 32
        shifts = mx.array(32 * (last + 1) - ends, mx.uint32)
        earlier = tiles[..., mx.array((last - 1) % count)]
        # In two steps, because shifting by 32 is undefined.
        states = (tiles[..., mx.array(last)] >> shifts) | ((earlier << 1) << (31 - shifts))
        values = codebook_values(states & 0xFFFF, self.codebook)
        return values.reshape(-1, columns // TILE, TILE, TILE).swapaxes(1, 2).reshape(-1, columns)

    def decode(self, arrays: Mapping[str, mx.array], columns: int) -> mx.array:
        inner = self.inner(arrays["codes"], columns).astype(mx.float32)
        rotated = _hadamard(_hadamard(inner, HADAMARD).T, HADAMARD).T
        return rotated * arrays["column_scales"] * arrays["row_scales"][:, None]


@dataclass(frozen=True)
class TrellisRows(Encoding):
    """ExLlamaV3's embedding tables, where each row decodes alone, in groups of 256 columns.

        group = signs * H256(scale * mul1(states))

    `codes` are uint16: per group, a float16 scale, then a ring of 256 symbols, lowest bit first.
    State i is symbols i, i - 1, ... from its lowest bit up. `signs` is float16 [columns], shared.
    """

    bits: int

    @property
    def code_bits(self) -> int:
        return self.bits

    @property
    def label(self) -> str:
        return f"trellis {self.bits}-bit"

    def decode(self, arrays: Mapping[str, mx.array], columns: int) -> mx.array:
        groups = arrays["codes"].reshape(-1, columns // RING, 1 + 16 * self.bits)
        scales = mx.contiguous(groups[..., :1]).view(mx.float16).astype(mx.float32)
        places = mx.arange(16, dtype=mx.uint32)
        ring = (groups[..., 1:, None].astype(mx.uint32) >> places) & 1
        symbols = (ring.reshape(*groups.shape[:2], RING, self.bits) << places[: self.bits]).sum(-1)
        states = symbols
        for back in range(1, -(-16 // self.bits)):
            states = states | (mx.roll(symbols, back, -1) << (back * self.bits))
        values = codebook_values(states & 0xFFFF, "mul1").astype(mx.float32) * scales
        return mx.hadamard_transform(values).flatten(1) * arrays["signs"]
