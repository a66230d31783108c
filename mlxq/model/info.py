"""What `load` knows about a model, kept on it for generation and for reports."""

from dataclasses import dataclass, field

import mlx.nn as nn

from mlxq.upstream import TokenizerWrapper

_ATTRIBUTE = "_mlxq_info"


@dataclass(frozen=True)
class ModelInfo:
    """The defaults stand for a model that something else loaded."""

    name: str = "The model"
    format: str | None = None
    backend: str | None = None
    dtype: str | None = None
    context_length: int | None = None
    vocabulary_size: int | None = None
    ranks: int = 1  # that share its layers; with several, a call waits for the others
    # A draft model is passed without its tokenizer, which must still be checked.
    tokenizer: TokenizerWrapper | None = field(default=None, repr=False, compare=False)


def set_info(model: nn.Module, info: ModelInfo) -> None:
    setattr(model, _ATTRIBUTE, info)


def info_of(model: nn.Module) -> ModelInfo:
    return getattr(model, _ATTRIBUTE, ModelInfo())
