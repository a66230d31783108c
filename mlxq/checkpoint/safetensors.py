"""The safetensors container: a u64 length, a JSON header of that length, then the data.

The safetensors library rejects Jlama's Q4 type and reads through a memory map, hence this reader.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxq.checkpoint.jsonfile import (
    LFS_POINTER,
    MAX_JSON_BYTES,
    lfs_pointer_error,
    require_modest_json,
)
from mlxq.checkpoint.tensors import HOST_TYPES, Tensor
from mlxq.errors import FETCH_AGAIN, CheckpointError, UnsupportedError

MAX_TENSORS = 500_000  # in one file
MAX_AXES = 8
MAX_AXIS_LENGTH = 2**31 - 1  # MLX's own limit


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Tensor]
    metadata: dict[str, Any]


def read_header(path: Path) -> Header:
    """The tensors of one file, each checked to lie inside it and apart from the others."""
    text, file_size = _header_text(path)
    if text.count(b'"data_offsets"') > MAX_TENSORS:  # counted first, as parsing takes far longer
        raise _damaged(path, f"describes more than {MAX_TENSORS:,} tensors")
    require_modest_json(path, text)
    try:
        entries = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"has a header that is not valid JSON ({error})") from error
    if not isinstance(entries, dict):
        raise _damaged(path, "has a header that is not a JSON object")
    metadata = entries.pop("__metadata__", None)
    start = 8 + len(text)
    tensors = {name: _tensor(path, name, entry, start) for name, entry in entries.items()}
    check_extents(path, list(tensors.values()), file_size)
    return Header(tensors, metadata if isinstance(metadata, dict) else {})


def _damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} {cause}. {FETCH_AGAIN}")


def _header_text(path: Path) -> tuple[bytes, int]:
    try:
        file_size = path.stat().st_size
        with path.open("rb") as file:
            opening = file.read(len(LFS_POINTER))
            if opening == LFS_POINTER:
                raise lfs_pointer_error(path)
            if file_size < 8:
                raise _damaged(path, "is truncated" if file_size else "is empty")
            length = int.from_bytes(opening[:8], "little")
            if length > MAX_JSON_BYTES:
                if opening[8:9] == b"{" and length < file_size:
                    raise _damaged(path, f"has a header of over {MAX_JSON_BYTES:,} bytes")
                raise _damaged(path, "is not a safetensors file: it does not begin with a header")
            if 8 + length > file_size:
                raise _damaged(path, "is truncated: it ends inside its header")
            file.seek(8)
            return file.read(length), file_size
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be read: {error.strerror}. Check that it exists and is readable."
        ) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("a name occurs twice")
    return entries


def _is_counts(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)


def _tensor(path: Path, name: str, entry: Any, data_start: int) -> Tensor:
    fields: Any = entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = (fields.get(key) for key in ("dtype", "shape", "data_offsets"))
    if not (isinstance(dtype, str) and _is_counts(shape) and _is_counts(offsets)):
        raise _damaged(path, f"describes tensor {name} without a valid type, shape and offsets")
    if dtype not in HOST_TYPES:
        raise UnsupportedError(
            f"{path}: tensor {name} has the type {dtype}, which mlxq does not read. "
            f"Use a checkpoint whose types are among {', '.join(HOST_TYPES)}."
        )
    if (
        len(shape) > MAX_AXES
        or max(shape, default=0) > MAX_AXIS_LENGTH
        or math.prod(filter(None, shape)) >= 2**60
        or (dtype == "Q4" and (not shape or shape[-1] % 2))
    ):
        raise _damaged(path, f"gives tensor {name} the impossible shape {shape[:MAX_AXES]}")
    if len(offsets) != 2:
        raise _damaged(path, f"does not give tensor {name} a start and an end")
    tensor = Tensor(name, dtype, tuple(shape), path, data_start + offsets[0])
    if offsets[1] - offsets[0] != tensor.nbytes:
        raise tensor.damaged(
            f"needs {tensor.nbytes:,} bytes, but its offsets span {offsets[1] - offsets[0]:,}"
        )
    return tensor


def check_extents(path: Path, tensors: list[Tensor], file_size: int) -> None:
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
    if needed > file_size:
        raise _damaged(
            path, f"is truncated: it has {file_size:,} bytes and its header describes {needed:,}"
        )
    previous = None
    for tensor in sorted((t for t in tensors if t.nbytes), key=lambda t: t.offset):
        if previous and tensor.offset < previous.offset + previous.nbytes:
            raise tensor.damaged(f"overlaps {previous.name}")
        previous = tensor
