"""Rows of codes as little-endian bit streams: code i fills bits i*b to i*b + b - 1."""

import math

import mlx.core as mx
import numpy as np

from mlxq.arrays import HostArray


def _period(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and those bytes."""
    common = math.gcd(bits, 8)
    return 8 // common, bits // common


def unpack(words: HostArray, bits: int) -> HostArray:
    """`[rows, n]` 32-bit words -> `[rows, 32 * n / bits]` uint8 codes."""
    count, width = _period(bits)
    rows, periods = words.shape[0], words.shape[1] * 4 // width
    data = np.ascontiguousarray(words).view(np.uint8).reshape(rows, periods, width)
    codes = np.empty((rows, periods, count), np.uint8)
    for index in range(count):
        byte, shift = divmod(index * bits, 8)
        code = data[..., byte] >> shift
        if shift + bits > 8:
            code |= data[..., byte + 1] << (8 - shift)
        codes[..., index] = code & (2**bits - 1)
    return codes.reshape(rows, periods * count)


def pack(codes: HostArray, bits: int) -> HostArray:
    """`[rows, n]` uint8 codes -> `[rows, n * bits / 32]` uint32 words."""
    count, width = _period(bits)
    rows, periods = codes.shape[0], codes.shape[1] // count
    grouped = codes.reshape(rows, periods, count)
    data = np.zeros((rows, periods, width), np.uint8)
    for index in range(count):
        byte, shift = divmod(index * bits, 8)
        data[..., byte] |= grouped[..., index] << shift
        if shift + bits > 8:
            data[..., byte + 1] |= grouped[..., index] >> (8 - shift)
    return data.reshape(rows, periods * width).view(np.uint32)


def unpack_on_device(words: mx.array, bits: int) -> mx.array:
    """`unpack` in MLX operations."""
    count, width = _period(bits)
    data = words.view(mx.uint8).reshape(words.shape[0], -1, width)
    codes = []
    for index in range(count):
        byte, shift = divmod(index * bits, 8)
        code = data[..., byte] >> shift
        if shift + bits > 8:
            code = code | (data[..., byte + 1] << (8 - shift))
        codes.append(code & (2**bits - 1))
    return mx.stack(codes, axis=-1).flatten(1)
