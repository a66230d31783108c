"""The CPU kernels of the other processor family, cross-compiled and run under qemu-user."""

import os
import platform
import shutil
import struct
import subprocess
from unittest import mock

import mlx.core as mx
import numpy as np

from mlxq.arrays import host_view
from mlxq.backends.cpu import build, eager
from support.tools import ROOT, require

OTHER = "aarch64" if platform.machine() == "x86_64" else "x86_64"
COMPILER, QEMU = f"{OTHER}-linux-gnu-g++", f"qemu-{OTHER}"
FLAGS = {"aarch64": "-march=armv8.2-a+dotprod", "x86_64": "-march=haswell"}
_HEADER_BYTES = 4096


class _Library:
    def __init__(self, path):
        self._path, self._symbols = path, path.read_bytes()

    def address(self, name):
        return (self._path, name) if f"\0{name}\0".encode() in self._symbols else 0


class CrossNative:
    """Stands in for `mlxq.backends.cpu.native.Native`."""

    def __init__(self, flag, scratch):
        require(shutil.which(COMPILER) and shutil.which(QEMU), f"{COMPILER} and {QEMU}")
        self._flag, self._file, self._driver = flag, scratch / "call", scratch / "driver"
        source = ROOT / "tests" / "support" / "cross_driver.cpp"
        subprocess.run([COMPILER, f"-I{ROOT / 'cpu'}", source, "-o", self._driver], check=True)

    def library(self, source, **defines):
        flags = [*build.KERNEL_FLAGS, self._flag, *(f"-D{k}={v}" for k, v in defines.items())]
        with mock.patch.dict(os.environ, CXX=COMPILER):
            return _Library(build.compiled(source, flags))

    def caller_for(self, x):
        return self.call

    def call(self, kernel, inputs, strided, shapes, dtypes, numbers):
        outputs = [mx.zeros(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        views = [host_view(array) for array in (*inputs, *outputs)]
        header = struct.pack(
            "<2q16d", len(inputs), len(outputs), *numbers, *[0] * (16 - len(numbers))
        )
        data, offsets = bytearray(_HEADER_BYTES), {}
        for view in views:
            if (key := (view.ctypes.data, view.shape, view.strides)) not in offsets:
                offsets[key] = len(data)  # an array given twice is one array there too
                data += view.tobytes() + bytes(-view.nbytes % 64)
            strides = np.array(np.empty(view.shape, np.uint8).strides, np.int64)
            axes = [n for part in (view.shape, strides) for n in (*part, *[0] * (8 - view.ndim))]
            header += struct.pack("<q2i16q", offsets[key], eager.type_code(view), view.ndim, *axes)
        data[: len(header)] = header
        self._file.write_bytes(data)
        root = ["-L", f"/usr/{OTHER}-linux-gnu", "-cpu", "max"]
        subprocess.run([QEMU, *root, self._driver, *kernel, self._file], check=True)
        data = self._file.read_bytes()
        for view in views:
            if view.flags.c_contiguous:  # `arrange` changes its inputs
                start = offsets[view.ctypes.data, view.shape, view.strides]
                view[...] = np.frombuffer(data, view.dtype, view.size, start).reshape(view.shape)
        return outputs
