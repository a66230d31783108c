"""A folder that appears whole or not at all."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mlxq.errors import OutputError, some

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
# What goes with a model's weights and stays true in any format, in lower case.
_COMPANIONS = """
    config.json generation_config.json *processor_config.json chat_template.j*
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt tokenizer.model sentencepiece*.model spiece.model *.tiktoken
    configuration_*.py modeling_*.py tokenization_*.py
    readme.md licen[cs]e* *[-_]licen[cs]e* notice notice.* use_policy*
"""
_WEIGHTS = "model.safetensors model-*-of-*.safetensors"
_LISTINGS = "model.safetensors.index.json quant*_config.json .gitattributes"
# Finder's, and what macOS keeps beside each file on a disk that it did not format.
_LITTER = ".ds_store ._*"
# Once its input ends: removes the staging folder, and the former one or else puts that back.
_CLEAN_UP = """
read -r _
rm -rf "$1"
if [ -e "$3" ]; then rm -rf "$2"; elif [ -e "$2" ]; then mv "$2" "$3"; fi
"""


def require_vacant(target: Path) -> None:
    try:
        final = _real(target)
        exists = os.path.lexists(target) or os.path.lexists(final)
        taken = exists and (not final.is_dir() or any(final.iterdir()))
    except OSError as error:
        raise _failure(target, error) from error
    if taken:
        raise OutputError(f"{target} already exists. Choose another output folder, or remove it.")


def require_replaceable(target: Path, replace: bool) -> None:
    """With `replace`, `target` may hold a model, but nothing else that would be lost with it."""
    try:
        final = _real(target)
        entries = list(final.iterdir()) if final.is_dir() else []
        kept = [path for path in entries if not _matches(path.name, _LITTER)]
        others = [path.name for path in kept if not _is_part_of_a_model(path)]
    except OSError as error:
        raise _failure(target, error) from error
    if not entries:
        return require_vacant(target)
    if not any(_matches(path.name, _WEIGHTS) for path in kept):
        others = [path.name for path in kept]
    if others:
        raise OutputError(
            f"{target} holds something other than one model's files ({some(others)}), so not even "
            "--force replaces it. Choose another output folder, or move those away."
        )
    if not replace:
        raise OutputError(
            f"{target} already exists. Choose another output folder, or replace it with --force."
        )


def require_space(target: Path, needed: int) -> None:
    try:
        place = next(path for path in _real(target).parents if path.exists())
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
    final, mark = _real(target), secrets.token_hex(4)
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


def is_companion(name: str) -> bool:
    """Whether a file of this name is a model's settings, tokenizer, card or licence."""
    return _matches(name, _COMPANIONS)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _matches(name: str, *patterns: str) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in " ".join(patterns).split())


def _is_part_of_a_model(path: Path) -> bool:
    if path.is_dir():  # the hub's record of a download
        return path.name == ".cache" and set(os.listdir(path)) <= {"huggingface"}
    return _matches(path.name, _COMPANIONS, _WEIGHTS, _LISTINGS)


def _real(target: Path) -> Path:
    """What would be replaced. It can exist where `target` does not, as with `absent/..`."""
    return Path(os.path.realpath(target))


def _failure(target: Path, error: OSError) -> OutputError:
    return OutputError(
        f"{target} cannot be written: {error.strerror}. "
        "Check the free space and the permissions, or choose another output folder."
    )
