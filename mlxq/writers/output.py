"""A folder that appears whole or not at all."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlxq.errors import OutputError

_WEIGHT_SUFFIXES = (
    ".safetensors",
    ".index.json",
    ".bin",
    ".pt",
    ".pth",
    ".gguf",
    ".onnx",
    ".h5",
    ".pdparams",
)


def require_vacant(target: Path) -> None:
    try:
        taken = os.path.lexists(target) and (not target.is_dir() or any(target.iterdir()))
    except OSError as error:
        raise _failure(target, error) from error
    if taken:
        raise OutputError(f"{target} already exists. Choose another output folder, or remove it.")


@contextlib.contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """An empty folder beside `target`, renamed to it if the block ends well and removed if not."""
    require_vacant(target)
    final = target.resolve()
    staging = final.with_name(f".{final.name}.partial-{secrets.token_hex(4)}")
    try:
        staging.mkdir(parents=True)
        yield staging
        staging.rename(final)
    except OSError as error:
        raise _failure(target, error) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def copy_support_files(source: Path, target: Path) -> None:
    """The config, tokenizer, licence and so on: every visible file that is not weights."""
    for path in source.iterdir():
        if (
            path.is_file()
            and not path.name.startswith(".")
            and not path.name.endswith(_WEIGHT_SUFFIXES)
        ):
            shutil.copyfile(path, target / path.name)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _failure(target: Path, error: OSError) -> OutputError:
    return OutputError(
        f"{target} cannot be written: {error.strerror}. "
        "Check the free space and the permissions, or choose another output folder."
    )
