"""A folder that appears whole or not at all."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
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
# Once its input ends: removes the staging folder, and the former one or else puts that back.
_CLEAN_UP = """
read -r _
rm -rf "$1"
if [ -e "$3" ]; then rm -rf "$2"; elif [ -e "$2" ]; then mv "$2" "$3"; fi
"""


def require_vacant(target: Path) -> None:
    try:
        taken = os.path.lexists(target) and (not target.is_dir() or any(target.iterdir()))
    except OSError as error:
        raise _failure(target, error) from error
    if taken:
        raise OutputError(f"{target} already exists. Choose another output folder, or remove it.")


def require_replaceable(target: Path, replace: bool) -> None:
    """With `replace`, `target` may hold a model, but nothing else that would be lost with it."""
    try:
        entries = list(target.iterdir()) if target.is_dir() else []
    except OSError as error:
        raise _failure(target, error) from error
    if not entries:
        return require_vacant(target)
    if not replace:
        raise OutputError(
            f"{target} already exists. Choose another output folder, or replace it with --force."
        )
    is_model = target / "config.json" in entries and any(
        path.name.endswith(_WEIGHT_SUFFIXES) for path in entries
    )
    if not is_model or any(path.is_dir() and path.name != ".cache" for path in entries):
        raise OutputError(
            f"{target} holds something other than one model's files, so --force does not replace "
            "it. Choose another output folder, or remove it."
        )


def require_space(target: Path, needed: int) -> None:
    try:
        place = next(path for path in target.resolve().parents if path.exists())
        free = shutil.disk_usage(place).free
    except OSError as error:
        raise _failure(target, error) from error
    if free < needed:
        raise OutputError(
            f"{target} needs {needed / 1e9:.2f} GB, and its disk has {free / 1e9:.2f} GB free. "
            "Make room, or choose an output folder on another disk."
        )


@contextlib.contextmanager
def staged_folder(target: Path, replace: bool = False) -> Iterator[Path]:
    """An empty folder beside `target`, renamed to it if the block ends well and removed if not."""
    if replace:
        require_replaceable(target, True)
    else:
        require_vacant(target)
    final, mark = target.resolve(), secrets.token_hex(4)
    staging = final.with_name(f".{final.name}.partial-{mark}")
    former = final.with_name(f".{final.name}.former-{mark}")
    # A process of its own, which outlives a SIGKILL of this one or of its group.
    cleaner = subprocess.Popen(
        ["/bin/sh", "-c", _CLEAN_UP, "mlxq", staging, former, final],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.defpath},
        start_new_session=True,
    )
    try:
        staging.mkdir(parents=True)
        yield staging
        if replace and final.exists():
            require_replaceable(target, True)  # it may have changed meanwhile
            final.rename(former)
        staging.rename(final)
    except OSError as error:
        raise _failure(target, error) from error
    finally:
        cleaner.communicate(b"\n")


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
