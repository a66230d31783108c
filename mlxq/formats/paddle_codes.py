"""Narrowing PaddleNLP's codes, which it stores as 16-bit floats, to bytes. Nothing is rounded."""

import functools
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from mlxq.arrays import HostArray
from mlxq.checkpoint.tensors import Tensor
from mlxq.schemes import bitstream
from mlxq.schemes.affine import Affine, affine_matrix
from mlxq.schemes.base import Matrix
from mlxq.schemes.small_float import SmallFloat, small_float_matrix

E5M2_BOUND = 57344
_NOT_A_CODE = 0x100
_BAND = 64


@dataclass(frozen=True)
class Kind:
    name: str
    bits: int
    bound: int  # the code of the largest weight


FP8, INT8, INT4 = Kind("FP8 (e4m3)", 8, 448), Kind("int8", 8, 127), Kind("int4", 4, 7)


def kind_with_largest(magnitude: float) -> Kind | None:
    """Scaling by the largest weight puts it on the bound; an integer may go one further down."""
    kinds: dict[float, Kind] = {448: FP8, 127: INT8, 128: INT8, 7: INT4, 8: INT4}
    return kinds.get(magnitude)


def kind_of_sample(values: HostArray) -> Kind | None:
    """The kind that some of a linear's codes suggest; None if they could be of several."""
    largest = float(np.abs(values).max())
    if not np.array_equal(values, np.rint(values)) or largest > INT8.bound + 1:
        return FP8 if largest <= FP8.bound else None
    if largest > INT4.bound + 1:
        return INT8
    return INT4 if largest >= INT4.bound else None


def read_matrix(
    weight: Tensor, kind: Kind, largest: HostArray, group: int, start: int, stop: int
) -> Matrix:
    """Rows of `weight` `[outputs, inputs]`, whose groups had the magnitudes `largest`."""
    codes = _narrowed(weight, kind, start, stop)
    scales = (largest[start:stop].astype(np.float64) / kind.bound).astype(np.float32)
    if kind is FP8:
        return small_float_matrix(SmallFloat(), codes, scales)
    columns = codes.shape[1]
    if columns % 8:
        codes = np.pad(codes, [(0, 0), (0, -columns % 8)])
    words = codes.view(np.uint32) if kind.bits == 8 else bitstream.pack(codes, kind.bits)
    encoding = Affine(kind.bits, group, zero=kind.bound + 1)
    return affine_matrix(encoding, columns, {"codes": words, "scales": scales})


def _narrowed(weight: Tensor, kind: Kind, start: int, stop: int) -> HostArray:
    """The rows as bytes. In bands of columns, which are turned while they are in the cache."""
    values = weight.read_rows(start, stop).T  # as it lies in the file
    codes = np.empty(values.shape[::-1], np.uint8)
    for first in range(0, len(values) if values.size else 0, _BAND):
        band = values[first : first + _BAND]
        if band.itemsize == 2:
            wide = _table(kind, band.dtype).take(band.view(np.uint16), mode="wrap")
        else:
            wide = _codes(band, kind)
        if wide.max() >= _NOT_A_CODE:
            raise weight.damaged(
                f"holds values that are not {kind.name} codes, though it has scales",
                "Check that weight_scales.json belongs to these weights.",
            )
        codes[:, first : first + _BAND] = wide.astype(np.uint8).T
    return codes


def _codes(values: HostArray, kind: Kind) -> HostArray:
    """uint16: each value's byte, or _NOT_A_CODE."""
    with np.errstate(all="ignore"):
        floats = values.astype(np.float32)
        if kind is FP8:
            narrow = floats.astype(ml_dtypes.float8_e4m3fn)
            codes, exact = narrow.view(np.uint8), narrow.astype(np.float32) == floats
        else:
            whole = np.clip(np.nan_to_num(np.rint(floats)), -kind.bound - 1, kind.bound)
            codes, exact = whole + (kind.bound + 1), whole == floats
    return np.where(exact, codes.astype(np.uint16), np.uint16(_NOT_A_CODE))


@functools.cache
def _table(kind: Kind, dtype: np.dtype[Any]) -> HostArray:
    return _codes(np.arange(1 << 16, dtype=np.uint16).view(dtype), kind)
