"""JQ4: the Q4 and I8 checkpoints of Jlama and Deliverance.

A tensor `T` of type Q4 or I8 has float32 scales in `T.qb`, one for each 32 values of its last axis.

    Q4   w = (nibble - 8) * scale   byte j of a block holds values j (low nibble) and j + 16
    I8   w = byte * scale

Only the headers tell the format: the config is the float model's. Vectors are stored as [1, N].
A tensor over 2 GiB may be cut into ranges of rows, named `T-part-0`, `T-part-1` and so on.
Upstream: Q4ByteBufferTensor.java and Q8ByteBufferTensor.java, in tjake/Jlama at 7b8ba42 and
edwardcapriolo/deliverance at 4ba5670.
"""

import itertools
import re
from dataclasses import replace

import numpy as np

from mlxq.arrays import HostArray
from mlxq.checkpoint.folder import Checkpoint
from mlxq.checkpoint.tensors import FLOATS, Tensor
from mlxq.formats.base import Contents, Format, Source, dense_source, require_floats, take_companion
from mlxq.schemes.affine import Affine
from mlxq.schemes.base import Matrix

BLOCK = 32
SCALES_SUFFIX = ".qb"
_PART = re.compile(r"(.+)-part-(\d{1,6})")


def _recognises(checkpoint: Checkpoint) -> bool:
    tensors = checkpoint.tensors.values()
    return any(tensor.dtype == "Q4" or tensor.name.endswith(SCALES_SUFFIX) for tensor in tensors)


def _read(checkpoint: Checkpoint) -> Contents:
    contents = Contents(checkpoint.config, plain=dict(checkpoint.tensors))
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype in ("Q4", "I8"):
            del contents.plain[name]
            scales = take_companion(contents.plain, name + SCALES_SUFFIX, tensor, "scales")
            contents.packed[name] = _source(tensor, scales)
        elif _PART.fullmatch(name) and tensor.dtype in FLOATS and len(tensor.shape) > 1:
            contents.packed[name] = dense_source(contents.plain.pop(name))
    _join_parts(contents.packed)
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


def _join_parts(sources: dict[str, Source]) -> None:
    cut: dict[str, dict[int, Source]] = {}
    for part in filter(None, map(_PART.fullmatch, list(sources))):
        cut.setdefault(part[1], {})[int(part[2])] = sources.pop(part[0])
    for name, parts in cut.items():
        ordered = [parts[number] for number in sorted(parts)]
        kinds = {(part.tensor.dtype, part.shape[1:]) for part in ordered}
        if name in sources or max(parts) != len(parts) - 1 or len(kinds) > 1:
            raise ordered[0].tensor.damaged(f"is one of parts that do not add up to {name}")
        sources[name] = _joined(ordered)


def _joined(parts: list[Source]) -> Source:
    starts = [0, *itertools.accumulate(part.row_count for part in parts[:-1])]

    def read(start: int, stop: int) -> Matrix:
        pieces = [
            part.read(*(min(max(row - first, 0), part.row_count) for row in (start, stop)))
            for part, first in zip(parts, starts, strict=True)
        ]
        arrays = {key: np.concatenate([p.arrays[key] for p in pieces]) for key in pieces[0].arrays}
        return replace(pieces[0], arrays=arrays)

    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return replace(parts[0], shape=shape, nbytes=sum(part.nbytes for part in parts), read=read)


def nibbles_in_order(blocks: HostArray) -> HostArray:
    """Q4 bytes -> bytes in which byte k of a block holds values 2k and 2k + 1."""
    pairs = blocks.view(np.uint16)
    shifted = pairs >> 4
    first = ((pairs & 0x0F) | (shifted & 0xF0)).astype(np.uint8)
    second = ((shifted & 0x0F) | ((pairs >> 8) & 0xF0)).astype(np.uint8)
    halves = np.stack([first.view(np.uint64), second.view(np.uint64)], axis=-1)
    return halves.view(np.uint8).reshape(blocks.shape)


FORMAT = Format(
    "jq4",
    "JQ4 (Jlama, Deliverance)",
    _recognises,
    _read,
    reads="Q4 and I8",
    verified="both producers' output",
)
