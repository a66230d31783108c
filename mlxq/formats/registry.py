"""The formats that mlxq reads, and the choice among them."""

from dataclasses import replace

from mlxq.checkpoint.folder import Checkpoint
from mlxq.errors import UnsupportedError
from mlxq.formats import exl3, gptq, jq4, mlx_native, paddle, uniform, unquantized
from mlxq.formats.base import Contents, Format
from mlxq.formats.leftovers import without_leftovers

# The first that recognises a checkpoint reads it.
FORMATS: tuple[Format, ...] = (
    jq4.FORMAT,
    *gptq.FORMATS,
    exl3.FORMAT,
    paddle.FORMAT,
    uniform.FORMAT,
    mlx_native.FORMAT,
    unquantized.FORMAT,
)


def supported() -> str:
    return "mlxq reads these formats: " + ", ".join(entry.title for entry in FORMATS) + "."


def identify(checkpoint: Checkpoint) -> Format:
    for candidate in FORMATS:
        if candidate.recognises(checkpoint):
            return candidate
    if method := checkpoint.quant_method:
        cause = f"{checkpoint.config_path} names the quantization method {method!r}, which"
    else:
        tensor = unquantized.foreign_tensors(checkpoint)[0]
        cause = f"{tensor.path}: tensor {tensor} has lost its scales, or is in a format that"
    raise UnsupportedError(f"{cause} is unknown to mlxq. {supported()} Use a copy in one of them.")


def read_contents(checkpoint: Checkpoint) -> tuple[str, Contents]:
    """The format's name, and what the checkpoint holds."""
    checkpoint = replace(checkpoint, tensors=without_leftovers(checkpoint))
    found = identify(checkpoint)
    return found.name, found.read(checkpoint)
