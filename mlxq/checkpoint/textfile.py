"""Text from a model folder or from the user, in any encoding that editors save."""

import codecs
import contextlib
import io
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from mlxq.checkpoint.jsonfile import read_small_file
from mlxq.errors import FETCH_AGAIN, ArgumentError, CheckpointError, warn

_TEXT_FILES = (
    "config.json",
    "*token*.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
)
_PIECE_BYTES = 1 << 16


def read_text(path: Path) -> str:
    data = read_small_file(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not text in UTF-8 or UTF-16. {FETCH_AGAIN}") from error


class LongText:
    """A user's text of any length, which can be read many times."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name, self._file = name, file
        file.seek(0)
        self._encoding: str = json.detect_encoding(file.read(4))
        if self._is_text():
            return
        may_be_legacy, self._encoding = self._encoding == "utf-8", "cp1252"
        if not (may_be_legacy and self._is_text()):
            raise ArgumentError(f"{name} is not text in UTF-8, UTF-16 or UTF-32. Save it as UTF-8.")
        warn(f"{name} is not UTF-8, and is read as Windows-1252. If it is not, save it as UTF-8.")

    def pieces(self) -> Iterator[str]:
        """Every line ends in a plain newline."""
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self._encoding)(), True)
        self._file.seek(0)
        while data := self._file.read(_PIECE_BYTES):
            yield decoder.decode(data)
        yield decoder.decode(b"", final=True)

    def _is_text(self) -> bool:
        try:
            return not any("\0" in piece for piece in self.pieces())
        except UnicodeError:
            return False


@contextlib.contextmanager
def open_long_text(path: Path) -> Iterator[LongText]:
    """The path "-" is standard input."""
    name = "Standard input" if str(path) == "-" else str(path)
    with contextlib.ExitStack() as files:
        try:
            file: IO[bytes] = (
                sys.stdin.buffer
                if str(path) == "-"
                else files.enter_context(open(os.path.expanduser(path), "rb"))
            )
            if not file.seekable():
                pipe, file = file, files.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
            text = LongText(name, file)
        except OSError as error:
            raise ArgumentError(
                f"{name} cannot be read: {error.strerror}. Give the path of a text file."
            ) from error
        yield text


@contextlib.contextmanager
def in_plain_utf8(folder: Path, replaced: Mapping[str, str] | None = None) -> Iterator[Path]:
    """`folder`, or a stand-in whose tokenizer files are in the one encoding transformers reads.

    `replaced` gives other texts for some of its files, by name.
    """
    files = {path for pattern in _TEXT_FILES for path in folder.glob(pattern)}
    texts = {path.name: read_text(path) for path in filter(_needs_recoding, files)}
    texts |= replaced or {}
    if not texts:
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        for path in folder.iterdir():
            if path.name in texts:
                Path(temporary, path.name).write_bytes(texts[path.name].encode())
            else:
                Path(temporary, path.name).symlink_to(path.absolute())
        yield Path(temporary)


def _needs_recoding(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"
