"""A target is made with a scratch folder, has `seeds` and `words`, and is called with bytes."""

import contextlib
import warnings

from fuzz import containers, folders, gguf_files, protocol
from mlxq import MlxqError

TARGETS = {
    "safetensors": containers.Safetensors,
    "pickle": containers.Pickle,
    "gguf": gguf_files.Headers,
    "formats": folders.Formats,
    "models": folders.Models,
    "gguf-models": gguf_files.Models,
    "stdio": protocol.Stdio,
}


def attempt(target, data):
    """The input is taken, or refused with an MlxqError. Any other exception is a find."""
    with contextlib.suppress(MlxqError), warnings.catch_warnings(action="ignore"):
        target(data)
