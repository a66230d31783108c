"""Paddle's container, written an array at a time: `pickle.dump` would need them all at once."""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mlxq.arrays import BFLOAT16, HostArray
from mlxq.checkpoint.pdparams import TYPES

_STRIPE_BYTES = 1 << 23


def write_pdparams(path: Path, arrays: Iterable[tuple[str, HostArray]]) -> None:
    """A protocol-4 pickle of `dict(arrays)`, row-major, with bfloat16 as uint16 like Paddle's."""
    with path.open("wb") as file:
        file.write(pickle.PROTO + b"\x04" + pickle.EMPTY_DICT)
        for name, values in arrays:
            file.write(_text(name))
            _write_array(file, values.view(np.uint16) if values.dtype == BFLOAT16 else values)
            file.write(pickle.SETITEM)
            del values  # before the next one is made
        file.write(pickle.STOP)


def _write_array(file: BinaryIO, values: HostArray) -> None:
    byte_order, code = values.dtype.str[0], values.dtype.str[1:]
    if code not in TYPES or byte_order == ">":
        raise TypeError(f"A .pdparams file cannot hold {values.dtype}.")
    # NumPy 1's name for the module, which NumPy 2 reads too.
    file.write(
        _call(
            _global("numpy.core.multiarray", "_reconstruct"),
            _global("numpy", "ndarray"),
            _tuple(_int(0)),
            pickle.SHORT_BINBYTES + b"\x01b",
        )
    )
    dtype = _call(_global("numpy", "dtype"), _text(code), pickle.NEWFALSE, pickle.NEWTRUE)
    dtype += _tuple(_int(3), _text(byte_order), pickle.NONE * 3, _int(-1) * 2, _int(0))
    # The array's state: (version, shape, dtype, is_fortran, data).
    file.write(pickle.MARK + _int(1) + _tuple(*map(_int, values.shape)) + dtype + pickle.BUILD)
    file.write(pickle.NEWFALSE + pickle.BINBYTES8 + values.nbytes.to_bytes(8, "little"))
    if values.size:
        # In stripes, so that a transposed view is never copied whole.
        rows = np.atleast_1d(values)
        step = max(_STRIPE_BYTES * len(rows) // rows.nbytes, 1)
        for start in range(0, len(rows), step):
            file.write(np.ascontiguousarray(rows[start : start + step]).data)
    file.write(pickle.TUPLE + pickle.BUILD)


def _int(value: int) -> bytes:
    return pickle.BININT + value.to_bytes(4, "little", signed=True)


def _text(value: str) -> bytes:
    data = value.encode()
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _global(module: str, name: str) -> bytes:
    return _text(module) + _text(name) + pickle.STACK_GLOBAL


def _call(function: bytes, *arguments: bytes) -> bytes:
    return function + _tuple(*arguments) + pickle.REDUCE
