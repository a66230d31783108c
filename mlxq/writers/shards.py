"""Standard safetensors files, holding no more than one shard in memory."""

import shutil
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from mlxq.arrays import HostArray
from mlxq.errors import brief
from mlxq.writers.output import write_json

SHARD_BYTES = 2 * 10**9


class ShardWriter:
    """Writes `model.safetensors`, or numbered shards and their index if one file is not enough."""

    def __init__(self, folder: Path, framework: str = "pt") -> None:
        self._folder, self._metadata = folder, {"format": framework}
        self._pending: dict[str, HostArray] = {}
        self._pending_bytes = self._total_bytes = 0
        self._shards: list[list[str]] = []

    def add(self, name: str, values: HostArray) -> None:
        if self._pending and self._pending_bytes + values.nbytes > SHARD_BYTES:
            self._flush()
        self._pending[name] = np.asarray(values, order="C")
        self._pending_bytes += values.nbytes
        self._total_bytes += values.nbytes

    def close(self) -> None:
        self._flush()
        count = len(self._shards)
        files: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            suffix = f"-{index + 1:05}-of-{count:05}" if count > 1 else ""
            path = self._draft(index).rename(self._folder / f"model{suffix}.safetensors")
            files |= dict.fromkeys(names, path.name)
        if count > 1:
            contents = {"metadata": {"total_size": self._total_bytes}, "weight_map": files}
            write_json(self._folder / "model.safetensors.index.json", contents)

    def _draft(self, index: int) -> Path:
        return self._folder / f"shard-{index}"

    def _flush(self) -> None:
        path = self._draft(len(self._shards))
        try:
            save_file(self._pending, path, self._metadata)
        except SafetensorError as error:
            raise OSError(0, brief(error)) from error
        shutil.copymode(self._folder / "config.json", path)  # the library's own is owner-only
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0
