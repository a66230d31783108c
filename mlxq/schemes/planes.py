"""Blocks of 32 codes as bit planes, from which a shift and a mask give four codes as four bytes.

A code's bits are divided into planes 4, 2 and 1 bits wide, lowest bits first. The plane that holds
bits `low` to `low + width - 1` fills the block's words `low` to `low + width - 1`. Code 4q + b
lies in byte b of the plane's word `q * width // 8`, at bit `q * width % 8`.

The 1-bit plane then has nibbles 1 and 3 exchanged with 4 and 6. That puts each 16 codes in one half
of its word, so that a GPU's lane reads only its own.
"""

from collections.abc import Iterator
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlxq.arrays import HostArray

Words = TypeVar("Words", HostArray, mx.array)


def _exchanged(words: Words) -> Words:
    difference = (words ^ words >> 12) & 0xF0F0
    exchanged: Words = words ^ difference ^ difference << 12
    return exchanged


def _places(bits: int, quad: int) -> Iterator[tuple[int, int, int, int]]:
    """For each plane: the word, the shift within its bytes, the mask, and the code's lowest bit."""
    for width in (4, 2, 1):
        if bits & width:
            low = bits & ~(2 * width - 1)
            yield low + quad * width // 8, quad * width % 8, (2**width - 1) * 0x01010101, low


def pack(codes: HostArray, bits: int) -> HostArray:
    """`[rows, n]` uint8 codes -> `[rows, n * bits / 32]` uint32 words."""
    quads = np.ascontiguousarray(codes.view(np.uint32).reshape(-1, 8).T)
    words = np.zeros((bits, quads.shape[1]), np.uint32)
    for quad, values in enumerate(quads):
        for word, shift, mask, low in _places(bits, quad):
            words[word] |= (values >> low & np.uint32(mask)) << shift
    if bits % 2:
        words[-1] = _exchanged(words[-1])
    return np.ascontiguousarray(words.T).reshape(len(codes), codes.shape[1] * bits // 32)


def unpack_on_device(words: mx.array, bits: int) -> mx.array:
    """`pack` undone, in MLX operations."""
    blocks = words.reshape(words.shape[0], -1, bits)
    if bits % 2:
        blocks = mx.concatenate([blocks[..., :-1], _exchanged(blocks[..., -1:])], axis=-1)
    quads = []
    for quad in range(8):
        parts = [
            (blocks[..., word] >> shift & mask) << low
            for word, shift, mask, low in _places(bits, quad)
        ]
        quads.append(sum(parts[1:], parts[0]))
    return mx.stack(quads, axis=-1).flatten(1).view(mx.uint8)
