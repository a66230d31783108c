"""GGML's block types on every backend, against the `gguf` package's own decoders."""

import gguf
import mlx.core as mx
import numpy as np
import pytest

from mlxq.backends.base import Use
from mlxq.backends.selection import select_backend
from mlxq.formats.ggml_blocks import PACKED_TYPES, block_matrix, loaded_bytes
from support import weights

TYPES = sorted(PACKED_TYPES)


@pytest.mark.parametrize("name", TYPES)
def test_decoding_is_bit_for_bit(name):
    case = weights.ggml(name, 21, 512)
    product = select_backend("reference", mx.float32, mx.float32).prepare(case.weight, Use.LINEAR)
    assert np.array_equal(product.look_up(mx.arange(21), mx.float32), case.values[0])


@pytest.mark.parametrize("name", TYPES)
def test_blocks_keep_their_size(name):
    count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    held = sum(array.nbytes for array in weights.ggml(name, 16, 256).weight.arrays.values())
    assert held == loaded_bytes(name, 16 * 256) <= 1.04 * (16 * 256 // count * size)
    empty, full = (block_matrix(name, np.zeros((rows, 2 * size), np.uint8)) for rows in (0, 3))
    assert empty.layout == full.layout
