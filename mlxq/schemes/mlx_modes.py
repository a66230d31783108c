"""MLX's modes of quantization, and the encodings that are laid out as its float ones are."""

from dataclasses import dataclass

from mlxq.schemes.base import Encoding
from mlxq.schemes.codebook import E2M1, Codebook
from mlxq.schemes.scaling import ScaleKind, Scaling
from mlxq.schemes.small_float import SmallFloat


@dataclass(frozen=True)
class Mode:
    """With the names of `mx.quantize`'s arguments."""

    group_size: int
    bits: int
    mode: str = "affine"

    def __str__(self) -> str:
        is_affine = self.mode == "affine"
        return f"{self.bits} bits, groups of {self.group_size}" if is_affine else self.mode


MXFP4 = Codebook("e2m1", E2M1, Scaling(32, ScaleKind.E8M0))
NVFP4 = Codebook("e2m1", E2M1, Scaling(16, ScaleKind.E4M3))
MXFP8 = SmallFloat(Scaling(32, ScaleKind.E8M0))
# MLX has no place for outer scales, which a weight in one of these encodings may have too.
FLOAT_MODES: dict[Encoding, Mode] = {
    MXFP4: Mode(32, 4, "mxfp4"),
    NVFP4: Mode(16, 4, "nvfp4"),
    MXFP8: Mode(32, 8, "mxfp8"),
}
