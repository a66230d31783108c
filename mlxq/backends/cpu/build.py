"""Compiling into a cache keyed by sources, flags, compiler and processor."""

import atexit
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from mlxq.errors import BackendError, brief, warn
from mlxq.paths import cache_folder, kernel_sources

_COMMON_FLAGS = ("-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")
KERNEL_FLAGS = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing")
_INSTALL = "Install one (`apt install g++`, or `xcode-select --install`), or name it in CXX."


def find_compiler() -> tuple[str, ...]:
    if named := shlex.split(os.environ.get("CXX", "")):
        if path := shutil.which(named[0]):
            return (path, *named[1:])
        raise BackendError(f"CXX names {named[0]}, which is not a C++ compiler here. {_INSTALL}")
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return (path,)
    raise BackendError(f"The CPU kernels need a C++ compiler, and none was found. {_INSTALL}")


def target_flags() -> tuple[str, ...]:
    """The instruction set to compile for: this processor's, unless MLXQ_CPU_FLAGS says another."""
    if (flags := os.environ.get("MLXQ_CPU_FLAGS")) is not None:
        return tuple(shlex.split(flags))
    if platform.machine() == "x86_64":
        return ("-march=native",)
    return ("-mcpu=native",) if platform.machine() == "aarch64" else ()


def compiled(source: str, flags: Sequence[str], depends_on: str = "") -> Path:
    """The shared library of `cpu/<source>.cpp`. Safe when several processes ask at once."""
    compiler = find_compiler()
    path = kernel_sources("cpu") / f"{source}.cpp"
    headers = sorted(path.parent.glob("abi.h" if source == "bridge" else "[!.]*.h"))
    text = [file.read_bytes() for file in (path, *headers)]
    key = (text, flags, depends_on, compiler, _version(compiler), _processor())
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    library = cache_folder() / "cpu-kernels" / f"{source}-{digest}.so"
    if not library.exists():
        library = _writable(library.parent) / library.name
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _compile([*compiler, *_COMMON_FLAGS, str(path), *flags], library)
    return library


def _compile(command: list[str], library: Path) -> None:
    if sys.stderr.isatty():
        print(f"Compiling {library.stem.partition('-')[0]} kernels, once...", file=sys.stderr)
    try:
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            output = Path(scratch, library.name)
            done = _run([*command, "-o", str(output)])
            if done.returncode == 0:
                output.replace(library)
                return
    except OSError as error:
        cause = brief(error)
    else:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        cause = errors[0] if errors else f"exit status {done.returncode}"
    raise BackendError(
        f"{command[0]} could not build {library.name} ({cause}). "
        "The CPU kernels need a C++20 compiler: install a newer one, or name it in CXX."
    )


def _run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )


@functools.cache
def _version(compiler: tuple[str, ...]) -> str:
    try:
        return _run([*compiler, "--version"]).stdout
    except OSError as error:
        raise BackendError(f"{compiler[0]} does not run: {brief(error)}. {_INSTALL}") from error


@functools.cache
def _processor() -> list[str]:
    """A home folder may be shared between machines."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    wanted = ("model name", "flags", "Features", "CPU part")
    return [platform.machine(), *sorted({line for line in lines if line.startswith(wanted)})]


@functools.cache
def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warn(
            f"{folder} cannot be written ({error.strerror}), so the CPU kernels are compiled at "
            "every start. Set MLXQ_CACHE to a folder that can."
        )
        folder = Path(tempfile.mkdtemp(prefix="mlxq-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
