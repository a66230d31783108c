"""The CPU kernels in a program of their own: cross-compiled under qemu-user, or sanitized."""

import ctypes
import os
import platform
import shutil
import struct
import subprocess
from unittest import mock

import mlx.core as mx
from numpy.lib.array_utils import byte_bounds

from mlxq.arrays import host_view
from mlxq.backends.cpu import build, eager
from support.tools import ROOT, require

OTHER = "aarch64" if platform.machine() == "x86_64" else "x86_64"
COMPILER, QEMU = f"{OTHER}-linux-gnu-g++", f"qemu-{OTHER}"
FLAGS = {"aarch64": "-march=armv8.2-a+dotprod", "x86_64": "-march=haswell"}
_HEADER_BYTES = 4096


class KernelFault(AssertionError):
    """With what the program printed."""


class _Library:
    def __init__(self, path):
        self._path, self._symbols = path, path.read_bytes()

    def address(self, name):
        return (self._path, name) if f"\0{name}\0".encode() in self._symbols else 0


class _StandAlone:
    """Stands in for `mlxq.backends.cpu.native.Native`."""

    def __init__(self, scratch, compiler, flags, launcher):
        self._compiler, self._flags, self._file = compiler, flags, scratch / "call"
        self._command = [*launcher, scratch / "driver"]
        source = ROOT / "tests" / "support" / "cross_driver.cpp"
        command = [compiler, *flags, f"-I{ROOT / 'cpu'}", source, "-o", scratch / "driver"]
        subprocess.run(command, check=True)

    def library(self, source, **defines):
        flags = [*build.KERNEL_FLAGS, *self._flags, *(f"-D{k}={v}" for k, v in defines.items())]
        with mock.patch.dict(os.environ, CXX=self._compiler):
            return _Library(build.compiled(source, flags))

    def caller_for(self, x):
        return self.call

    def call(self, kernel, inputs, strided, shapes, dtypes, numbers):
        outputs = [mx.zeros(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        arrays = (*inputs[:strided], *map(mx.contiguous, inputs[strided:]), *outputs)
        header = struct.pack(
            "<2q16d", len(inputs), len(outputs), *numbers, *[0] * (16 - len(numbers))
        )
        data, places = bytearray(_HEADER_BYTES), {}
        for view in map(host_view, arrays):
            low, high = byte_bounds(view)
            if (low, high) not in places:  # an array given twice is one array there too
                places[low, high] = len(data)
                data += ctypes.string_at(low, high - low)
            strides = [stride // view.itemsize for stride in view.strides]
            axes = [n for part in (view.shape, strides) for n in (*part, *[0] * (8 - view.ndim))]
            where = (places[low, high], high - low, view.ctypes.data - low)
            header += struct.pack("<3q2i16q", *where, eager.type_code(view), view.ndim, *axes)
        data[: len(header)] = header
        self._file.write_bytes(data)
        done = subprocess.run([*self._command, *kernel, self._file], capture_output=True, text=True)
        if done.returncode:
            raise KernelFault(done.stderr)
        data = self._file.read_bytes()
        for (low, high), start in places.items():  # `arrange` changes its inputs
            ctypes.memmove(low, data[start : start + high - low], high - low)
        return outputs


class CrossNative(_StandAlone):
    """For the other processor family."""

    def __init__(self, flag, scratch):
        require(shutil.which(COMPILER) and shutil.which(QEMU), f"{COMPILER} and {QEMU}")
        qemu = [QEMU, "-L", f"/usr/{OTHER}-linux-gnu", "-cpu", "max"]
        super().__init__(scratch, COMPILER, [flag], qemu)


class SanitizedNative(_StandAlone):
    """Under AddressSanitizer. One byte outside an array, read or written, is a `KernelFault`."""

    def __init__(self, flags, scratch):
        require(platform.system() == "Linux" and shutil.which("g++"), "Linux and g++")
        # Checks as calls cover every byte of a vector, and keep the build quick.
        sanitizer = ["-fsanitize=address", "--param=asan-instrumentation-with-call-threshold=0"]
        options = ["env", "ASAN_OPTIONS=detect_leaks=0:symbolize=0:redzone=2048"]
        super().__init__(scratch, "g++", [*flags, *sanitizer, "-O1"], options)
