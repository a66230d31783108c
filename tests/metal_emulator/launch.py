"""Loads compiled kernels into this process and hands them to runtime.c."""

import ctypes
import functools
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from . import compiler, toolchain
from .errors import CompileError
from .translate import MAX_BUFFERS

INPUT, OUTPUT, FILLED_OUTPUT = range(3)  # as in dispatch.h


class Buffer(ctypes.Structure):
    """`Buffer` of dispatch.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
        ("kind", ctypes.c_uint32),
        ("element_size", ctypes.c_uint32),
        ("loads", ctypes.c_uint64),
        ("bytes_loaded", ctypes.c_uint64),
    )


class Dispatch(ctypes.Structure):
    """`Dispatch` of dispatch.h."""

    _fields_ = (
        ("buffers", Buffer * MAX_BUFFERS),
        ("grid", ctypes.c_uint32 * 3),
        ("threadgroup", ctypes.c_uint32 * 3),
        ("max_iterations", ctypes.c_uint64),
        ("operations", ctypes.c_uint64),
        ("barriers", ctypes.c_uint64),
        ("fault_line", ctypes.c_int32),
        ("fault_slot", ctypes.c_int32),
        ("fault", ctypes.c_char * 256),
    )


Launcher = Callable[[Dispatch], None]


@functools.cache
def host_arch() -> str:
    arch = platform.machine()
    if sys.platform != "linux" or arch not in toolchain.TARGETS:
        raise RuntimeError(
            f"The Metal emulator runs on x86-64 and arm64 Linux, not on {arch} {sys.platform}."
        )
    if arch == "x86_64" and "avx2" not in Path("/proc/cpuinfo").read_text():
        raise RuntimeError("The Metal emulator needs an x86-64 CPU with AVX2.")
    return arch


@functools.cache
def _runtime() -> ctypes.CDLL:
    # Global, because kernels are linked against nothing and find these symbols when loaded.
    ctypes.CDLL("libm.so.6", mode=ctypes.RTLD_GLOBAL)
    runtime = ctypes.CDLL(str(compiler.runtime_library(host_arch())), mode=ctypes.RTLD_GLOBAL)
    runtime.emu_dispatch.argtypes = (ctypes.c_void_p, ctypes.POINTER(Dispatch))
    runtime.emu_dispatch.restype = None
    return runtime


def load(name: str, generated: str, header: str) -> Launcher:
    """Compile a variant for this machine. Only one launcher may run at a time."""
    runtime = _runtime()
    path = compiler.kernel_library(host_arch(), name, generated, header)
    try:
        entry = ctypes.CDLL(str(path)).emu_entry
    except OSError as error:
        if "undefined symbol" not in str(error):
            raise
        raise CompileError(f"a function is undefined, or not emulated: {error}") from None
    return functools.partial(runtime.emu_dispatch, entry)
