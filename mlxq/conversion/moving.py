"""Moving codes into one of MLX's modes. No code changes its value; scales may be rounded."""

from dataclasses import dataclass

import numpy as np

from mlxq.arrays import HostArray
from mlxq.conversion.floats import Arrays, Error
from mlxq.model.placement import Placement
from mlxq.schemes import bitstream
from mlxq.schemes.affine import Affine
from mlxq.schemes.base import FACTOR, ORDER, SHIFT, Layout, Matrix
from mlxq.schemes.dense import Dense
from mlxq.schemes.trellis import Trellis, TrellisRows

GROUPS = (128, 64, 32)


@dataclass(frozen=True)
class Mode:
    """With the names of `mx.quantize`'s arguments."""

    group_size: int
    bits: int
    mode: str = "affine"

    def __str__(self) -> str:
        is_affine = self.mode == "affine"
        return f"{self.bits} bits, groups of {self.group_size}" if is_affine else self.mode


class Misfit(Exception):
    """Its argument says what about a layer none of MLX's modes can hold."""


def fitting_mode(placement: Placement, inputs: int) -> Mode:
    """One mode for all its parts and experts: the most bits of any, and the smallest group."""
    layouts = {source.layout for source in placement.sources()}
    modes = {_mode_of(layout, inputs) for layout in sorted(layouts, key=_is_float)}
    return Mode(min(mode.group_size for mode in modes), max(mode.bits for mode in modes))


def _is_float(layout: Layout) -> bool:
    return isinstance(layout.encoding, Dense)


def _mode_of(layout: Layout, inputs: int) -> Mode:
    encoding, shared = layout.encoding, {name for name, _, _ in layout.shared}
    if isinstance(encoding, Trellis | TrellisRows):
        raise Misfit("trellis codes")
    if isinstance(encoding, Dense):
        raise Misfit("parts or experts of different kinds")
    if not isinstance(encoding, Affine):
        raise Misfit("8-bit floats whose scales are not powers of two")
    if inputs % GROUPS[-1]:
        raise Misfit("a width that is not a multiple of 32")
    if shared & {SHIFT, FACTOR}:
        raise Misfit("inputs that are smoothed or shifted")
    if ORDER in shared:
        raise Misfit("act-order, or groups that are not multiples of 32")
    for group in GROUPS:
        if inputs % group == 0 and encoding.group % group == 0:
            return Mode(group, encoding.bits)
    raise Misfit(f"groups of {encoding.group}")


def moved(
    matrix: Matrix, mode: Mode, inputs: int, dtype: np.dtype[np.generic], error: Error
) -> Arrays:
    encoding, arrays = matrix.encoding, matrix.arrays
    assert isinstance(encoding, Affine)
    owners = np.arange(0, inputs, mode.group_size) // encoding.group

    def per_group(name: str, default: float) -> HostArray:
        return arrays[name][:, owners].astype(np.float64) if name in arrays else np.array(default)

    scales = per_group("scales", 1)
    biases = per_group("biases", 0) - per_group("zeros", encoding.zero) * scales
    codes = bitstream.unpack(arrays["codes"], encoding.bits)[:, :inputs]
    return _affine(codes, scales, biases, mode, dtype, error)


def _affine(
    codes: HostArray,
    scales: HostArray,
    biases: HostArray,
    mode: Mode,
    dtype: np.dtype[np.generic],
    error: Error,
) -> Arrays:
    grouped = codes.reshape(len(codes), -1, mode.group_size).astype(np.float32)
    mean = np.einsum("rgc->rg", grouped).astype(np.float64) / mode.group_size
    squares = np.einsum("rgc,rgc->rg", grouped, grouped).astype(np.float64)  # exact: under 2^24
    spread = squares - mode.group_size * mean**2

    def sum_of_squares(slope: HostArray, base: HostArray) -> float:
        """Of slope * code + base, over all codes."""
        return float((slope**2 * spread + mode.group_size * (slope * mean + base) ** 2).sum())

    new_scales = scales.astype(dtype)
    slope = new_scales.astype(np.float64) - scales
    # The bias takes up what rounding the scale does to the group's mean.
    new_biases = (biases - slope * mean).astype(dtype)
    base = new_biases.astype(np.float64) - biases
    error.add(sum_of_squares(slope, base), sum_of_squares(scales, biases))
    return {"weight": bitstream.pack(codes, mode.bits), "scales": new_scales, "biases": new_biases}
