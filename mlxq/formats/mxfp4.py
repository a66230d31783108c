"""The experts of gpt-oss, as OpenAI published them.

<stack>_blocks   U8 [experts, outputs, inputs / 32, 16]   e2m1 codes, low nibble first
<stack>_scales   U8 [experts, outputs, inputs / 32]       w = e2m1(code) * 2 ** (scale - 127)
"""

from mlxq.checkpoint.folder import Checkpoint
from mlxq.formats.base import Contents, Format, take_companion
from mlxq.formats.float_codes import e2m1_source, matrix_shape
from mlxq.formats.grids import grid_of

_CODES = "_blocks"


def _recognises(checkpoint: Checkpoint) -> bool:
    return any(name.endswith(f"_proj{_CODES}") for name in checkpoint.tensors)


def _read(checkpoint: Checkpoint) -> Contents:
    contents = Contents(checkpoint.config, plain=dict(checkpoint.tensors))
    for name in [name for name in contents.plain if name.endswith(_CODES)]:
        blocks, stack = contents.plain.pop(name), name.removesuffix(_CODES)
        scales = take_companion(contents.plain, f"{stack}_scales", blocks, "scales")
        if (blocks.dtype, scales.dtype, blocks.shape) != ("U8", "U8", (*scales.shape, 16)) or (
            len(scales.shape) != 3
        ):
            raise blocks.damaged(f"should be 16 bytes for each byte of {scales}")
        codes = blocks.reshaped((*scales.shape[:2], scales.shape[2] * 16))
        shape = matrix_shape(codes, 2)
        grid = grid_of(scales, codes, shape, ())
        contents.packed[f"{stack}.weight"] = e2m1_source(codes, shape, grid)
    return contents


FORMAT = Format(
    "mxfp4",
    "gpt-oss MXFP4",
    _recognises,
    _read,
    reads="the experts of gpt-oss",
    verified="mlx-lm 0.32.2, on random codes",
)
