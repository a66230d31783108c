"""A model folder, opened: its config and its tensors' headers, but none of their data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxq.checkpoint.jsonfile import read_json
from mlxq.checkpoint.shards import read_tensors
from mlxq.checkpoint.tensors import Tensor
from mlxq.errors import CheckpointError


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def config_path(self) -> Path:
        return self.folder / "config.json"

    @property
    def quantization_config(self) -> dict[str, Any]:
        """What config.json says about quantization; a multimodal model may nest it."""
        for config in (self.config, text_config(self.config)):
            if isinstance(settings := config.get("quantization_config"), dict):
                return settings
        return {}

    @property
    def quant_method(self) -> str:
        return str(self.quantization_config.get("quant_method") or "").lower()


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that describes the language model."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def open_checkpoint(folder: Path) -> Checkpoint:
    try:
        if not (folder / "config.json").exists():
            raise CheckpointError(
                f"{folder} has no config.json. Give the folder that holds a model's config, "
                "weights and tokenizer."
            )
        return Checkpoint(folder, read_json(folder / "config.json"), read_tensors(folder))
    except OSError as error:
        raise CheckpointError(
            f"{folder} cannot be read: {error.strerror}. Check its permissions."
        ) from error
