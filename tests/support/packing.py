"""The formats' definitions, written out slowly and plainly, apart from mlxq's own code."""

import numpy as np


def pack_stream(codes, bits):
    """`[rows, n]` codes -> uint32 words: a bit stream per row, lowest bit first."""
    stream = (codes[..., None].astype(np.uint8) >> np.arange(bits, dtype=np.uint8)) & 1
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.uint32)


def e4m3_values():
    byte = np.arange(256)
    exponent, mantissa = byte >> 3 & 15, byte & 7
    size = np.where(exponent, (1 + mantissa / 8) * 2.0 ** (exponent - 7), mantissa / 8 * 2.0**-6)
    return np.where(byte & 128, -size, size)


def hadamard(size):
    signs = np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) % 2
    return np.where(signs, -1.0, 1.0) / np.sqrt(size)


def codebook(name):
    """The float16 value of each of the 65536 states."""
    states = np.arange(1 << 16, dtype=np.uint32)
    if name == "mul1":
        sums = (states * np.uint32(0x83DCD12D)).view(np.uint8).reshape(-1, 4).sum(axis=1)
        return ((1024 + sums) * 887 / 2**17 - 1329 / 128).astype(np.float16)
    mcg = states * np.uint32(0xCBAC1FED)
    hashed = mcg if name == "mcg" else states * np.uint32(89226354) + np.uint32(64248484)
    halves = ((hashed & 0x8FFF8FFF) ^ 0x3B603B60).view(np.float16).reshape(-1, 2)
    return halves.astype(np.float64).sum(axis=1).astype(np.float16)


def trellis_inner(trellis, name):
    """int16 `[I/16, O/16, n]` -> Q as float16 `[I, O]`."""
    tiles_in, tiles_out, n = trellis.shape
    ring = np.unpackbits(trellis.view("<u4").astype(">u4").view(np.uint8), axis=-1)
    values, inner = codebook(name), np.empty((tiles_in, 16, tiles_out, 16), np.float16)
    for p in range(256):
        end = (p + 1) * n // 16
        states = ring[..., np.arange(end - 16, end) % (16 * n)] @ (1 << np.arange(15, -1, -1))
        row = 2 * (p >> 3 & 3) + (p & 1) + 8 * (p >> 1 & 1)
        inner[:, row, :, (p >> 5) + 8 * (p >> 2 & 1)] = values[states]
    return inner.reshape(tiles_in * 16, tiles_out * 16)


def trellis_weight(trellis, name, suh, svh):
    """W as float64 `[O, I]`."""
    inner, h = trellis_inner(trellis, name).astype(np.float64), hadamard(128)
    inputs, outputs = inner.shape
    right = (inner.reshape(-1, 128) @ h).reshape(inputs // 128, 128, outputs)
    return ((h @ right).reshape(inputs, outputs) * suh[:, None] * svh).T


def trellis_table(words, signs, bits):
    """An embedding's uint16 `[rows, G * (1 + 16 * bits)]` -> float64 `[rows, G * 256]`."""
    groups = words.reshape(len(words), len(signs), -1)
    scales = groups[..., :1].copy().view(np.float16).astype(np.float64)
    ring = np.unpackbits(groups[..., 1:].copy().view(np.uint8), axis=-1, bitorder="little")
    symbols = ring.reshape(*groups.shape[:2], 256, bits) @ (1 << np.arange(bits))
    states = sum(np.roll(symbols, j, axis=-1) << (j * bits) for j in range(16) if j * bits < 16)
    values = codebook("mul1")[states & 0xFFFF] * scales
    return (values @ hadamard(256) * signs).reshape(len(words), -1)
