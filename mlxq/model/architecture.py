"""Building one of mlx-lm's models from a config, without weights."""

import copy
import dataclasses
from pathlib import Path

import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq import upstream
from mlxq.errors import CheckpointError, UnsupportedError, brief
from mlxq.model.config import Config, normalised


class Architecture:
    def __init__(self, config: Config, config_path: Path) -> None:
        self.config_path = config_path
        model_type = config.get("model_type")
        if not isinstance(model_type, str):
            raise CheckpointError(
                f"{config_path} has no model_type. Copy config.json from the original model."
            )
        classes = upstream.architecture_classes(config)
        # A `model_file` replaces the named architecture with code from the folder.
        if classes is None or config.get("model_file"):
            name = config.get("model_file") or model_type
            raise UnsupportedError(
                f"{config_path} asks for the architecture {name!r}, which mlxq does not have. It "
                "runs the text architectures of mlx-lm, and never code from a model's folder."
            )
        self.model_type = model_type
        self._model_class, self._arguments_class = classes
        fields = None
        if dataclasses.is_dataclass(self._arguments_class):
            fields = {field.name for field in dataclasses.fields(self._arguments_class)}
        try:
            self.config = normalised(
                config, None if not fields or "text_config" in fields else fields
            )
        except (TypeError, ValueError) as error:
            raise self._unusable(error) from error

    def build(self) -> nn.Module:
        """A fresh model. Its random weights are lazy, and are replaced before they are computed."""
        try:
            arguments = self._arguments_class.from_dict(copy.deepcopy(self.config))
            model: nn.Module = self._model_class(arguments)
        except Exception as error:  # a wrong value can fail anywhere in the constructor
            raise self._unusable(error) from error
        model.eval()
        return model

    def _unusable(self, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"{self.config_path} does not describe a {self.model_type} model that mlx-lm can "
            f"build: {brief(error)}. Compare it with the original model's config.json."
        )


def parameter_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(array.shape) for name, array in dict(tree_flatten(model.parameters())).items()
    }
