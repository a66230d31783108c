"""A target is made with a scratch folder, has `seeds` and `words`, and is called with bytes."""

import contextlib
import warnings

from fuzz import containers, folders, protocol
from mlxq import MlxqError

TARGETS = {
    "safetensors": containers.Safetensors,
    "pickle": containers.Pickle,
    "formats": folders.Formats,
    "models": folders.Models,
    "stdio": protocol.Stdio,
}


def attempt(target, data):
    """The input is taken, or refused with an MlxqError. Any other exception is a find."""
    with contextlib.suppress(MlxqError), warnings.catch_warnings(action="ignore"):
        target(data)
