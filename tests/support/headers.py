"""Precompiled headers for GCC, which otherwise spends much of a cold run parsing the same ones.

The code that it generates stays the same, and it passes over a header that does not fit.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import mlx.core as mx
from filelock import FileLock

from mlxq.backends.cpu import build
from support.tools import ROOT

_CACHE = ROOT / ".headers_cache"
# The system's alone, so that no change to cpu/ can leave it stale.
_FOR_KERNELS = """
#if defined(PORTABLE)
#elif defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <vector>
"""
_MLX_PREAMBLE = "mlx/backend/cpu/compiled_preamble.h"
_MLX_FLAGS = ("-std=c++17", "-O3", "-fPIC")


def _is_gcc(compiler):
    return "Free Software Foundation" in build._version((compiler,))


def _precompiled(compiler, flags, name, text):
    """A folder in which the header `name`, holding `text`, is precompiled."""
    key = repr((compiler, build._version((compiler,)), mx.__version__, flags, text))
    folder = _CACHE / hashlib.sha256(key.encode()).hexdigest()[:16]
    result, source, draft = folder / f"{name}.gch", folder / "source.h", folder / "draft"
    result.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not result.exists():
            source.write_text(text)
            subprocess.run([compiler, *flags, "-x", "c++-header", source, "-o", draft], check=True)
            draft.replace(result)
    return folder


def use_for_cpu_kernels(monkeypatch):
    compile_plainly = build._compile

    def compile_sooner(command, library):
        compiler, *arguments = command
        is_usual = Path(compiler).name.endswith(("c++", "g++")) and _is_gcc(compiler)
        if is_usual and set(build.KERNEL_FLAGS) <= set(arguments):
            # A variant's own definitions have values, and mean nothing to these headers.
            flags = [a for a in arguments if a[0] == "-" and not (a[:2] == "-D" and "=" in a)]
            folder = _precompiled(compiler, flags, "source.h", _FOR_KERNELS)
            command = [*command, "-include", str(folder / "source.h")]
        compile_plainly(command, library)

    monkeypatch.setattr(build, "_compile", compile_sooner)


def use_for_mlx(monkeypatch, scratch):
    """On a CPU, each variant of an `mx.compile`d function is built by the `g++` on PATH."""
    compiler = shutil.which("g++")
    if not compiler or not _is_gcc(compiler):
        return
    flags = [*_MLX_FLAGS, f"-I{Path(mx.__file__).parent / 'include'}"]
    folder = _precompiled(compiler, flags, _MLX_PREAMBLE, f'#include "{_MLX_PREAMBLE}"\n')
    wrapper = scratch / "g++"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([compiler, f"-I{folder}"])} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(scratch), prepend=os.pathsep)
