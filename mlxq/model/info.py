"""What `load` knows about a model, kept on it for generation and for reports."""

from dataclasses import dataclass

import mlx.nn as nn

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


def set_info(model: nn.Module, info: ModelInfo) -> None:
    setattr(model, _ATTRIBUTE, info)


def info_of(model: nn.Module) -> ModelInfo:
    return getattr(model, _ATTRIBUTE, ModelInfo())
