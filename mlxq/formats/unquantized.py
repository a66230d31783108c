"""Float checkpoints, as transformers and mlx-lm write them."""

from mlxq.checkpoint.folder import Checkpoint
from mlxq.checkpoint.tensors import FLOATS, Tensor
from mlxq.formats.base import Contents, Format


def foreign_tensors(checkpoint: Checkpoint) -> list[Tensor]:
    """Weights that are not floats, and so are some format's codes."""
    return [
        tensor
        for name, tensor in checkpoint.tensors.items()
        if "weight" in name.rpartition(".")[2] and tensor.dtype not in FLOATS
    ]


def _recognises(checkpoint: Checkpoint) -> bool:
    return not checkpoint.quant_method and not foreign_tensors(checkpoint)


def _read(checkpoint: Checkpoint) -> Contents:
    return Contents(checkpoint.config, plain=dict(checkpoint.tensors))


FORMAT = Format(
    "unquantized",
    "unquantized",
    _recognises,
    _read,
    reads="safetensors in float16, bfloat16 or float32",
    verified="[transformers](models.md)",
)
