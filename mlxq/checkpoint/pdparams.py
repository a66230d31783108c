"""Paddle's container: one pickle of a dict from name to NumPy array.

Each array's data is one byte string in the file, so it is read by offset like any other tensor.
NumPy has no bfloat16: Paddle stores it as uint16, and the format says which one U16 means.
"""

import math
from pathlib import Path
from typing import Any

from mlxq.checkpoint.jsonfile import LFS_POINTER, lfs_pointer_error
from mlxq.checkpoint.paddle_pieces import Piece, PiecedTensor
from mlxq.checkpoint.picklewalk import Array, DType, Span, walk
from mlxq.checkpoint.safetensors import MAX_AXES, MAX_AXIS_LENGTH
from mlxq.checkpoint.tensors import Tensor
from mlxq.errors import FETCH_AGAIN, CheckpointError, UnsupportedError

# NumPy's type codes -> their safetensors names.
TYPES = {
    "b1": "BOOL",
    **{f"f{size}": f"F{8 * size}" for size in (2, 4, 8)},
    **{f"{kind}{size}": f"{kind.upper()}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
}
MAX_TENSORS = 50_000

_PARAMETER_NAMES = "StructuredToParameterName@@"
_SLICED_ARRAYS = "UnpackBigParamInfor@@"


def read_pdparams(path: Path) -> dict[str, Tensor]:
    """The tensors of one file, each checked to lie inside it. Tied ones may share their bytes."""
    entries = _entries(path)
    entries.pop(_PARAMETER_NAMES, None)
    sliced = entries.pop(_SLICED_ARRAYS, {})
    if len(entries) > MAX_TENSORS:
        raise _damaged(path, f"has more than {MAX_TENSORS:,} entries")
    if not isinstance(sliced, dict):
        raise _damaged(path, f"has an entry {_SLICED_ARRAYS} that is not a dict")
    tensors = {name: _tensor(path, name, value) for name, value in entries.items()}
    joined = {name: _joined(path, name, layout, tensors) for name, layout in sliced.items()}
    return tensors | joined


def _joined(path: Path, name: str, layout: Any, tensors: dict[str, Tensor]) -> Tensor:
    """Takes the flat slices of one array out of `tensors`."""
    match layout:
        case {"OriginShape": shape, "slices": [*names]} if _is_shape(shape) and name.isprintable():
            slices = [tensors.pop(n) for n in names if isinstance(n, str) and n in tensors]
            if (
                len(slices) == len(names)
                and len({part.dtype for part in slices}) == 1
                and all(len(part.shape) == 1 for part in slices)
                and sum(part.size for part in slices) == math.prod(shape)
            ):
                pieces = tuple(map(_piece, slices))
                return PiecedTensor(name, slices[0].dtype, shape, path, 0, pieces=pieces)
    raise _damaged(path, f"has slices of {name[:100]!r} that do not make up its shape")


def _piece(tensor: Tensor) -> Piece:
    if isinstance(tensor, PiecedTensor):
        return tensor.pieces[0]
    return Piece(Span(tensor.offset, tensor.nbytes), tensor.nbytes)


def _damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} {cause}. {FETCH_AGAIN}")


def _entries(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise lfs_pointer_error(path)
            file.seek(0)
            entries = walk(file, path)
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be read: {error.strerror}. Check that it exists and is readable."
        ) from error
    if not isinstance(entries, dict):
        raise _damaged(path, "does not hold a dict from names to arrays")
    return entries


def _tensor(path: Path, name: str, value: Any) -> Tensor:
    if not name.isprintable():
        raise _damaged(path, f"has an entry with the unprintable name {name[:100]!r}")
    match value:
        case (str(), Array() as array) | (Array() as array):  # a pair adds Paddle's own name
            pass
        case _:
            raise UnsupportedError(
                f"{path}: the entry {name} is not an array. "
                "Use a file that holds a model's state dict and nothing else."
            )
    dtype = _type_name(path, name, array.dtype)
    if not _is_shape(array.shape):
        raise _damaged(path, f"gives tensor {name} an impossible shape")
    if not (isinstance(array.data, Span) and array.fortran in (False, True)):
        raise _damaged(path, f"does not give tensor {name} its data and their order")
    tensor = Tensor(name, dtype, array.shape, path, array.data.offset, bool(array.fortran))
    if array.data.is_text and tensor.nbytes <= array.data.length <= 2 * tensor.nbytes:
        pieces = (Piece(array.data, tensor.nbytes),)
        return PiecedTensor(name, dtype, array.shape, path, 0, tensor.column_major, pieces)
    if array.data.length != tensor.nbytes:
        raise tensor.damaged(f"needs {tensor.nbytes:,} bytes, but has {array.data.length:,}")
    return tensor


def _type_name(path: Path, name: str, dtype: Any) -> str:
    match dtype:
        case DType(str(code), "<" | "|" | "=") if code in TYPES:
            return TYPES[code]
        case DType(str(code), "<" | "|" | "=" | ">"):
            if code in TYPES:
                kind = "big-endian numbers"
            else:
                kind = "Python objects" if code.startswith("O") else f"the type {code[:20]!r}"
            raise UnsupportedError(
                f"{path}: tensor {name} holds {kind}, which mlxq does not read. "
                "Use a checkpoint whose arrays are little-endian floats or integers."
            )
    raise _damaged(path, f"does not give tensor {name} a type")


def _is_shape(shape: Any) -> bool:
    return (
        isinstance(shape, tuple)
        and len(shape) <= MAX_AXES
        and all(type(length) is int and 0 <= length <= MAX_AXIS_LENGTH for length in shape)
        and math.prod(filter(None, shape)) < 2**60
    )
