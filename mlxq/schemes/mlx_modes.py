"""The encodings whose codes and scales are laid out as in one of MLX's float modes."""

from typing import NamedTuple

from mlxq.schemes.base import Encoding
from mlxq.schemes.codebook import E2M1, Codebook
from mlxq.schemes.scaling import ScaleKind, Scaling
from mlxq.schemes.small_float import SmallFloat


class Mode(NamedTuple):
    name: str
    bits: int
    group: int


MXFP4 = Codebook("e2m1", E2M1, Scaling(32, ScaleKind.E8M0))
NVFP4 = Codebook("e2m1", E2M1, Scaling(16, ScaleKind.E4M3))
MXFP8 = SmallFloat(Scaling(32, ScaleKind.E8M0))
_MODES: dict[Encoding, Mode] = {
    MXFP4: Mode("mxfp4", 4, 32),
    NVFP4: Mode("nvfp4", 4, 16),
    MXFP8: Mode("mxfp8", 8, 32),
}


def float_mode(encoding: Encoding) -> Mode | None:
    """MLX has no place for outer scales, which a weight in such an encoding may have too."""
    return _MODES.get(encoding)
