"""A hub model's headers, without a download.

Its settings are copied to a folder, where each weight file is a sparse one of the true length that
holds only the header. The usual readers then open that folder as they would any other.
"""

import io
import re
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mlxq.arrays import HostArray
from mlxq.checkpoint import hub, picklewalk, shards
from mlxq.checkpoint.folder import Checkpoint
from mlxq.checkpoint.gguf.header import parse_header
from mlxq.checkpoint.jsonfile import MAX_JSON_BYTES
from mlxq.checkpoint.tensors import Tensor
from mlxq.errors import CheckpointError, UnsupportedError, brief

_SETTINGS = re.compile(r"(?!(tokenizer|vocab)\.json$)[^/.][^/]*\.json")
_LEAST_REQUEST = 4096
_THREADS = 8
_TIMEOUT_SECONDS = 30


class Mirror:
    """`fetch` fills `folder`; give it to `hub.find`."""

    def __init__(self, folder: Path, revision: str | None) -> None:
        self.folder, self._revision = folder, revision
        self.repo = ""
        self.names: list[str] = []  # of all the model's files

    def fetch(self, repo: str, tag: str | None) -> Path:
        from huggingface_hub import HfApi

        info = HfApi().model_info(repo, revision=self._revision)
        self.repo, self._revision = repo, info.sha  # so that every range is of the same commit
        listed = (sibling.rfilename for sibling in info.siblings or [])
        self.names = [name for name in listed if {"", ".."}.isdisjoint(name.split("/"))]
        if parts := hub.gguf_parts(repo, self.names, tag):
            self._copy_each(parts, parse_header)
            return self.folder / parts[0]
        self._copy_each(list(filter(_SETTINGS.fullmatch, self.names)), _read_settings)
        weights = hub.weight_files(repo, self.names, lambda index: self.folder / index)
        self._copy_each(weights, _read_header)
        return self.folder

    def connected(self, checkpoint: Checkpoint) -> Checkpoint:
        """The same, with tensors that can be read, though only for their kind of contents.

        Formats look into a small tensor or two of every layer. A request for each would take
        minutes, so layers that differ only in their numbers all read those of the first.
        """
        modules: dict[str, list[Hashable]] = {}
        for name, tensor in sorted(checkpoint.tensors.items()):
            if type(tensor) is not Tensor:
                raise UnsupportedError(
                    f"{tensor.path} is in an old pickle protocol, which cannot be read in parts. "
                    "Download the model, and inspect its folder."
                )
            modules.setdefault(_module(name), []).append((tensor.dtype, tensor.shape))
        firsts: dict[Hashable, _Sample] = {}
        tensors: dict[str, Tensor] = {}
        for name, tensor in checkpoint.tensors.items():
            kind = (re.sub(r"\.\d+\.", "..", name), *modules[_module(name)])
            if kind not in firsts:
                firsts[kind] = _Sample(self, tensor)
            values = {item.name: getattr(tensor, item.name) for item in fields(tensor)}
            tensors[name] = _RemoteTensor(**values, sample=firsts[kind])
        return replace(checkpoint, tensors=tensors)

    def read(self, path: Path, start: int, count: int) -> tuple[bytes, int]:
        """At most `count` bytes of the file that `path` stands for, and that file's length."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(
            self.repo, path.relative_to(self.folder).as_posix(), revision=self._revision
        )
        wanted = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET",
            url,
            headers=build_hf_headers() | wanted,
            follow_redirects=True,
            timeout=_TIMEOUT_SECONDS,
        ) as response:
            if response.status_code == 416 and not start:  # an empty file
                return b"", 0
            hf_raise_for_status(response)
            if response.status_code == 206:
                length, skipped = response.headers["Content-Range"].rpartition("/")[2], 0
            elif start <= MAX_JSON_BYTES:  # a server may ignore the range, and send it all
                length, skipped = response.headers["Content-Length"], start
            else:
                raise UnsupportedError(
                    f"{path} is on a server that does not send parts of files. "
                    "Download the model, and inspect its folder."
                )
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skipped + count:
                    break
        return bytes(data[skipped : skipped + count]), int(length)

    def _copy_each(self, names: list[str], read: Callable[[BinaryIO, Path], object]) -> None:
        def copy(name: str) -> None:
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb", buffering=0) as target:
                read(io.BufferedReader(_CopyingFile(self, path, target), _LEAST_REQUEST), path)

        with ThreadPoolExecutor(_THREADS) as threads:
            for _ in threads.map(copy, names):  # an error or an interruption cancels the rest
                pass


def _read_settings(file: BinaryIO, path: Path) -> None:
    if (size := path.stat().st_size) <= MAX_JSON_BYTES:
        file.read(size)


def _read_header(file: BinaryIO, path: Path) -> None:
    """What is wrong with a safetensors header is reported when the copy is read."""
    if path.suffix == shards.PADDLE_SUFFIX:
        picklewalk.walk(file, path)
    elif (length := int.from_bytes(file.read(8), "little")) <= MAX_JSON_BYTES:
        file.read(length)


def _module(name: str) -> str:
    return name.partition(".weight")[0] if ".weight" in name else name.rpartition(".")[0]


class _CopyingFile(io.RawIOBase):
    """A remote file. Whatever is read from it goes to the same place in `copy`."""

    def __init__(self, mirror: Mirror, path: Path, copy: FileIO) -> None:
        self._mirror, self._path, self._copy = mirror, path, copy
        self._opening, self._size = mirror.read(path, 0, _LEAST_REQUEST)
        copy.truncate(self._size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._copy.fileno()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._copy.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        at = self._copy.tell()
        if (count := min(len(buffer), self._size - at)) <= 0:
            return 0
        data = self._opening[at : at + count] or self._mirror.read(self._path, at, count)[0]
        written = self._copy.write(data)
        buffer[:written] = data[:written]
        return written


class _Sample:
    """The bytes of one tensor, fetched as they are asked for, and kept."""

    def __init__(self, mirror: Mirror, tensor: Tensor) -> None:
        self._mirror, self._tensor = mirror, tensor
        self._pieces: dict[tuple[int, int], bytes] = {}

    def read(self, at: int, count: int) -> bytes:
        tensor = self._tensor
        if (at, count) not in self._pieces:
            try:
                data, _ = self._mirror.read(tensor.path, tensor.offset + at, count)
            except UnsupportedError:
                raise
            except Exception as error:  # of whichever HTTP library the hub's client uses
                raise CheckpointError(
                    f"{tensor.path} cannot be fetched ({brief(error)}). Check the connection."
                ) from error
            if len(data) != count:
                raise tensor.damaged("runs past the end of the file", "Try again.")
            self._pieces[at, count] = data
        return self._pieces[at, count]


@dataclass(frozen=True, slots=True)
class _RemoteTensor(Tensor):
    sample: _Sample = field(kw_only=True, compare=False)

    def _fill(self, file: FileIO, at: int, target: HostArray) -> None:
        if target.size:
            target.reshape(-1)[:] = np.frombuffer(self.sample.read(at, target.size), np.uint8)
