"""Integer codes with a scale for each group of columns: w = (code - zero) * scale + bias.

    codes    uint32 [rows, columns * bits / 32]   a bit stream per row, as in MLX
    scales   float  [rows, groups]
    zeros    uint8 or float32 [rows, groups]      optional; without it, one zero serves all
    biases   float  [rows, groups]                optional; MLX's form, never beside a zero

Kernels rely on `columns` being a multiple of 32 and `group` being 16 or a multiple of 32. The
last group may be partial. `affine_matrix` pads and reorders any other grouping into that form.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlxq.arrays import HostArray, narrowed, round_up
from mlxq.schemes import bitstream
from mlxq.schemes.base import ORDER, Encoding, Matrix

BIT_WIDTHS = (2, 3, 4, 5, 6, 8)
BLOCK = 32


@dataclass(frozen=True)
class Affine(Encoding):
    bits: int
    group: int
    zero: int = 0

    @property
    def code_bits(self) -> int:
        return self.bits

    @property
    def label(self) -> str:
        return f"affine {self.bits}-bit"

    def decode(self, arrays: Mapping[str, mx.array], columns: int) -> mx.array:
        codes = bitstream.unpack_on_device(arrays["codes"], self.bits).astype(mx.float32)
        if missing := -columns % self.group:
            codes = mx.pad(codes, [(0, 0), (0, missing)])
        codes = codes.reshape(codes.shape[0], -1, self.group)

        def per_group(name: str) -> mx.array:
            return arrays[name].astype(mx.float32)[..., None]

        zeros = per_group("zeros") if "zeros" in arrays else self.zero
        weights = (codes - zeros) * per_group("scales")
        if "biases" in arrays:
            weights = weights + per_group("biases")
        return weights.flatten(1)[:, :columns]

    def compacted(self, arrays: dict[str, HostArray]) -> tuple[Encoding, dict[str, HostArray]]:
        if "biases" in arrays:
            return self, arrays
        compact = {"scales": narrowed(arrays["scales"])}
        if (zeros := arrays.get("zeros")) is None:
            return self, compact
        if zeros.dtype == np.uint8 and zeros.min() == zeros.max():
            return replace(self, zero=int(zeros.min())), compact
        return self, compact | {"zeros": zeros}


def affine_matrix(
    encoding: Affine,
    columns: int,
    arrays: dict[str, HostArray],
    column_groups: HostArray | None = None,
) -> Matrix:
    """A matrix in the kernels' form, from codes with any grouping.

    `column_groups` names each column's group, where groups are not runs of `encoding.group`.
    """
    runs = np.arange(columns) // encoding.group
    if column_groups is None or np.array_equal(column_groups, runs):
        if encoding.group >= columns:
            encoding = replace(encoding, group=round_up(columns, BLOCK))
        if columns % BLOCK == 0 and (encoding.group == 16 or encoding.group % BLOCK == 0):
            return Matrix(encoding, columns, arrays)
        column_groups = runs

    order, group = _grouped_order(column_groups, arrays["scales"].shape[1])
    codes = bitstream.unpack(arrays["codes"], encoding.bits)
    # Padding repeats a code, to no effect: its input is zero.
    codes = bitstream.pack(codes.take(order, axis=1, mode="clip"), encoding.bits)
    wanted = -(-order.size // group)
    groups = np.minimum(np.arange(wanted), arrays["scales"].shape[1] - 1)
    arrays = {name: codes if name == "codes" else a[:, groups] for name, a in arrays.items()}
    return Matrix(replace(encoding, group=group), order.size, arrays, {ORDER: order})


def _grouped_order(column_groups: HostArray, group_count: int) -> tuple[HostArray, int]:
    """Columns sorted by group, each group padded to one size; and that size."""
    columns = column_groups.size
    sizes = np.bincount(column_groups, minlength=group_count)
    group = 16 if sizes.max() <= 16 else round_up(int(sizes.max()), BLOCK)
    by_group = np.argsort(column_groups, kind="stable")
    rank = np.arange(columns) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    places = column_groups[by_group].astype(np.int64) * group + rank
    order = np.full(round_up(int(places[-1]) + 1, BLOCK), columns, np.int32)
    order[places] = by_group
    return order, group
