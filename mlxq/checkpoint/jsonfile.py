"""JSON from a model folder, in any encoding that editors save."""

import json
from pathlib import Path
from typing import Any

from mlxq.errors import FETCH_AGAIN, CheckpointError

MAX_JSON_BYTES = 100_000_000
LFS_POINTER = b"version https://git-lfs"


def lfs_pointer_error(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} is a Git LFS pointer, not the file itself. "
        "Run `git lfs pull` in its folder, or pass the model's hub id."
    )


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in `path`."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise CheckpointError(f"{path} is over {MAX_JSON_BYTES:,} bytes long. {FETCH_AGAIN}")
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be read: {error.strerror}. Check that it exists and is readable."
        ) from error
    if data.startswith(LFS_POINTER):
        raise lfs_pointer_error(path)
    try:
        # Given bytes, json tells UTF-8 from UTF-16 and skips a byte-order mark.
        value = json.loads(data, object_hook=_untag_float)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise CheckpointError(
            f"{path} is not valid JSON: {cause}. Correct it, or fetch the model again."
        ) from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. {FETCH_AGAIN}")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _untag_float(value: dict[str, Any]) -> Any:
    """transformers 5 writes infinity as {"__float__": "Infinity"}."""
    if len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return value
