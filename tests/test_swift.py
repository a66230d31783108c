"""The Swift package: its own tests, and the example that uses it from outside."""

import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest

from support.scripted import thinker
from support.server import wait_until
from support.tools import ROOT, require

ENVIRONMENT = os.environ | {"MLXQ_EXECUTABLE": sys.executable}
FLAGS = ("-debug-info-format", "none", "-Xswiftc", "-warnings-as-errors")

# The load never ends and never lets go of the GIL, so no thread of Python's can end the process.
STUCK = """
import ctypes, sys
def hook(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] == "mlx":
        print("stuck", file=sys.stderr, flush=True)
        ctypes.PyDLL(None).sleep(3600)
sys.addaudithook(hook)
"""


@pytest.fixture(autouse=True, scope="module")
def _swift_is_installed():
    # A Mac has a `swift` even without the developer tools.
    banner = run("swift", "--version").stdout if shutil.which("swift") else ""
    major = re.search(r"Swift version (\d+)", banner)
    require(major and int(major[1]) >= 6, "Swift 6 or later, so the Swift package was not tested")


def run(*command, **arguments):
    return subprocess.run(
        command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True, **arguments
    )


def swift(*arguments):
    done = run("swift", *arguments, *FLAGS)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_package():
    assert "Test run with" in swift("test", "--disable-xctest")


def test_an_outside_app_chats_and_leaves_nothing_behind_when_killed(tmp_path):
    swift("build", "--package-path", "examples/swift-chat")
    app = [ROOT / "examples/swift-chat/.build/debug/swift-chat", thinker(tmp_path / "m", "Four.")]
    done = run(*app, input="Two and two?\nAgain?\n")
    assert (done.returncode, done.stdout) == (0, "Four.\nFour.\n"), done.stderr

    (tmp_path / "sitecustomize.py").write_text(STUCK)
    paths = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    environment = ENVIRONMENT | {"PYTHONPATH": paths}
    with subprocess.Popen(app, env=environment, stderr=subprocess.PIPE) as process:
        assert b"stuck\n" in process.stderr
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    try:
        assert children
        wait_until(lambda: not any(map(is_running, children)))
    finally:
        for child in filter(is_running, children):
            child.kill()
