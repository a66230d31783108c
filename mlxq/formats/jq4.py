"""JQ4: the Q4 and I8 checkpoints of Jlama and Deliverance.

A tensor `T` of type Q4 or I8 has float32 scales in `T.qb`, one for each 32 values of its last axis.

    Q4   w = (nibble - 8) * scale   byte j of a block holds values j (low nibble) and j + 16
    I8   w = byte * scale

Only the headers tell the format: the config is the float model's. Vectors are stored as [1, N].
Upstream: Q4ByteBufferTensor.java and Q8ByteBufferTensor.java, in tjake/Jlama at 7b8ba42 and
edwardcapriolo/deliverance at 4ba5670.
"""

import re
from dataclasses import replace

import numpy as np

from mlxq.arrays import HostArray
from mlxq.checkpoint.folder import Checkpoint
from mlxq.checkpoint.tensors import Tensor
from mlxq.errors import UnsupportedError
from mlxq.formats.base import Contents, Format, Source, require_floats, take_companion
from mlxq.schemes.affine import Affine
from mlxq.schemes.base import Matrix

BLOCK = 32
SCALES_SUFFIX = ".qb"
_PART = re.compile(r"-part-\d+$")


def _recognises(checkpoint: Checkpoint) -> bool:
    tensors = checkpoint.tensors.values()
    return any(tensor.dtype == "Q4" or tensor.name.endswith(SCALES_SUFFIX) for tensor in tensors)


def _read(checkpoint: Checkpoint) -> Contents:
    contents = Contents(checkpoint.config, plain=dict(checkpoint.tensors))
    for name, tensor in checkpoint.tensors.items():
        if _PART.search(name):
            raise UnsupportedError(
                f"{tensor.path}: tensor {tensor} is one part of a tensor that was cut at 2 GiB, "
                "which mlxq does not join. Write the model again with `mlxq quantize`."
            )
        if tensor.dtype in ("Q4", "I8"):
            del contents.plain[name]
            scales = take_companion(contents.plain, name + SCALES_SUFFIX, tensor, "scales")
            contents.packed[name] = _source(tensor, scales)
    for name, tensor in contents.plain.items():
        if name.endswith(SCALES_SUFFIX):
            raise tensor.damaged(f"has no Q4 or I8 tensor {name.removesuffix(SCALES_SUFFIX)}")
        # A true [1, N] matrix looks the same, and gets its axis back from the model.
        if len(tensor.shape) == 2 and tensor.shape[0] == 1:
            contents.plain[name] = replace(tensor, shape=tensor.shape[1:])
    return contents


def _source(codes: Tensor, scales: Tensor) -> Source:
    if len(codes.shape) < 2 or not codes.size or codes.shape[-1] % BLOCK:
        raise codes.damaged(
            f"does not have rows of whole {BLOCK}-value blocks",
            "Quantize the model again, leaving this tensor out.",
        )
    columns = codes.shape[-1]
    require_floats(scales, (*codes.shape[:-1], columns // BLOCK), codes)

    def read(start: int, stop: int) -> Matrix:
        data = codes.read_rows(start, stop)
        if codes.dtype == "Q4":
            encoding, stream = Affine(4, BLOCK, zero=8), nibbles_in_order(data)
        else:
            encoding, stream = Affine(8, BLOCK, zero=128), data.view(np.uint8) ^ 0x80
        arrays = {"codes": stream.view(np.uint32), "scales": scales.read_rows(start, stop)}
        return Matrix(encoding, columns, arrays)

    return Source(codes, codes.shape, codes.nbytes + scales.nbytes, read)


def nibbles_in_order(blocks: HostArray) -> HostArray:
    """Q4 bytes -> bytes in which byte k of a block holds values 2k and 2k + 1."""
    pairs = blocks.view(np.uint16)
    shifted = pairs >> 4
    first = ((pairs & 0x0F) | (shifted & 0xF0)).astype(np.uint8)
    second = ((shifted & 0x0F) | ((pairs >> 8) & 0xF0)).astype(np.uint8)
    halves = np.stack([first.view(np.uint64), second.view(np.uint64)], axis=-1)
    return halves.view(np.uint8).reshape(blocks.shape)


FORMAT = Format("jq4", "JQ4 (Jlama, Deliverance)", _recognises, _read)
