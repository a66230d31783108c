"""Text from a model folder, in any encoding that editors save."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlxq.checkpoint.jsonfile import LFS_POINTER, MAX_JSON_BYTES, lfs_pointer_error
from mlxq.errors import FETCH_AGAIN, CheckpointError

_TEXT_FILES = (
    "config.json",
    "*token*.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
)


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is over {MAX_JSON_BYTES:,} bytes long. {FETCH_AGAIN}")
    data = path.read_bytes()
    if data.startswith(LFS_POINTER):
        raise lfs_pointer_error(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not text in UTF-8 or UTF-16. {FETCH_AGAIN}") from error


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
