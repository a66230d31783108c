"""What this machine offers the tests."""

import os
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

ROOT = Path(__file__).parents[2]
HAS_GPU = mx.metal.is_available()


def require(available, what):
    """Skips the test, or fails it where nothing may be skipped."""
    if not available:
        required = os.environ.get("MLXQ_REQUIRE_TOOLS") == "1"
        (pytest.fail if required else pytest.skip)(f"needs {what}")


def folder_from(variable):
    """The folder that an environment variable names; without it the test is skipped."""
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


def mlxq_command(*arguments):
    return [sys.executable, "-m", "mlxq", *map(str, arguments)]


def run_mlxq(*arguments, stdin=b"", **environment):
    return subprocess.run(
        mlxq_command(*arguments), input=stdin, capture_output=True, env=os.environ | environment
    )
