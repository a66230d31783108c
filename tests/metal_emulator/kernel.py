"""The stand-in for mx.fast.metal_kernel."""

import math
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from . import launch, translate
from .errors import CompileError, KernelFault, describe_line

MAX_THREADS = 1024
MIN_DEVICE_ELEMENTS = 8  # MLX passes smaller inputs in the constant address space

_real_metal_kernel = mx.fast.metal_kernel
_lock = threading.Lock()  # runtime.c keeps the running dispatch in globals


class _Variant(NamedTuple):
    run: launch.Launcher
    buffer_names: list[str]


def _host_bytes(x: mx.array) -> np.ndarray:
    """The bytes of `x` in row order: its own memory, unless that is strided."""
    if x.size == 0:
        return np.empty(0, np.uint8)
    view = memoryview(x)
    return np.frombuffer(view if view.c_contiguous else view.tobytes(), np.uint8)


def _input_bytes(name: str, inputs: dict[str, mx.array]) -> np.ndarray:
    """An input, or the `x_shape`, `x_strides` or `x_ndim` that MLX adds for one."""
    if name in inputs:
        return _host_bytes(inputs[name])
    owner, _, field = name.rpartition("_")
    shape = inputs[owner].shape
    if field == "strides":
        return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
    return np.array(shape if field == "shape" else len(shape), np.int32)


def _new_output(shape: Sequence[int], dtype: mx.Dtype, init_value: float | None) -> np.ndarray:
    # Unsigned integers of the same width, because NumPy has no bfloat16.
    output = np.empty(shape, f"u{dtype.size}")
    if init_value is not None:
        output[...] = _host_bytes(mx.array([init_value]).astype(dtype)).view(output.dtype)[0]
    return output


class metal_kernel:
    """Takes the arguments of mx.fast.metal_kernel, but runs when called, not when evaluated.

    After a call, `cost` maps each buffer's name to the (loads, bytes) read from it, and
    `operations` and `barriers` hold the arithmetic instructions and barriers of all threads.
    `calibrating` lets the source include MLX's own kernel headers, which a Mac would not find.
    """

    max_iterations = 1 << 28  # loop iterations in one threadgroup that count as endless
    _load = staticmethod(launch.load)

    def __init__(
        self,
        name: str,
        input_names: Sequence[str],
        output_names: Sequence[str],
        source: str,
        header: str = "",
        ensure_row_contiguous: bool = True,
        atomic_outputs: bool = False,
        *,
        calibrating: bool = False,
        **options: Any,
    ) -> None:
        if not ensure_row_contiguous:
            raise NotImplementedError("strided inputs are not emulated")
        if not calibrating and re.search(r'#\s*include\s*(?:"|<mlx/)', header + source):
            raise CompileError('#include "..." finds no files on a Mac')
        self.name = name
        self.cost: dict[str, tuple[int, int]] = {}
        self.operations = self.barriers = 0
        self._input_names = list(input_names)
        self._output_names = list(output_names)
        self._header = header
        self._real = _real_metal_kernel(
            name, input_names, output_names, source, header, True, atomic_outputs, **options
        )
        self._variants: dict[object, _Variant] = {}

    def __call__(
        self,
        *,
        inputs: Sequence[mx.array | float],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        grid: tuple[int, int, int],
        threadgroup: tuple[int, int, int],
        template: Sequence[tuple[str, int | bool | mx.Dtype]] | None = None,
        init_value: float | None = None,
        verbose: bool = False,
        stream: mx.Stream | mx.Device | None = None,
    ) -> list[mx.array]:
        arrays = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        # All that MLX's generated source depends on. repr tells True from 1.
        passing = [(x.dtype, x.ndim == 0, x.size < MIN_DEVICE_ELEMENTS) for x in arrays]
        key = (repr(template), *output_dtypes, *passing)
        with _lock:
            if key not in self._variants:
                self._variants[key] = self._compile(
                    arrays,
                    output_shapes=output_shapes,
                    output_dtypes=output_dtypes,
                    grid=grid,
                    threadgroup=threadgroup,
                    template=template,
                    verbose=verbose,
                )
        outputs = [
            _new_output(shape, dtype, init_value)
            for shape, dtype in zip(output_shapes, output_dtypes, strict=True)
        ]
        mx.eval(arrays)
        self._run(
            self._variants[key],
            self._new_dispatch(grid, threadgroup),
            dict(zip(self._input_names, arrays, strict=True)),
            dict(zip(self._output_names, outputs, strict=True)),
            launch.OUTPUT if init_value is None else launch.FILLED_OUTPUT,
        )
        return [mx.array(y).view(dtype) for y, dtype in zip(outputs, output_dtypes, strict=True)]

    def _compile(self, inputs: list[mx.array], **call: Any) -> _Variant:
        # While exporting, MLX writes a kernel's full source even without Metal, so its rules
        # for signatures are never imitated here.
        records: list[dict[str, Any]] = []
        stand_ins = [mx.zeros_like(x) for x in inputs] or [mx.array(0)]
        mx.export_function(
            records.append, lambda *xs: self._real(inputs=xs[: len(inputs)], **call), *stand_ins
        )
        record = next(r for r in records if r.get("name") == "CustomKernel")
        name, generated = record["arguments"][:2]
        return _Variant(
            self._load(name, generated, self._header),
            translate.buffer_names(generated, self._header),
        )

    def _new_dispatch(self, grid: Sequence[int], threadgroup: Sequence[int]) -> launch.Dispatch:
        if min(threadgroup) < 1 or math.prod(threadgroup) > MAX_THREADS:
            raise KernelFault(
                f"{self.name}: threadgroup {tuple(threadgroup)} has {math.prod(threadgroup)} "
                f"threads; Metal allows 1 to {MAX_THREADS}"
            )
        if min(grid) < 0 or max(grid) >= 2**31:
            raise KernelFault(f"{self.name}: grid {tuple(grid)} is outside 0 to 2**31 - 1")
        return launch.Dispatch(
            grid=tuple(grid),
            threadgroup=tuple(map(min, threadgroup, grid)),
            max_iterations=self.max_iterations,
        )

    def _run(
        self,
        variant: _Variant,
        dispatch: launch.Dispatch,
        inputs: dict[str, mx.array],
        outputs: dict[str, np.ndarray],
        output_kind: int,
    ) -> None:
        names = variant.buffer_names
        memory = [outputs[n] if n in outputs else _input_bytes(n, inputs) for n in names]
        buffers = dispatch.buffers[: len(names)]
        for name, data, buffer in zip(names, memory, buffers, strict=True):
            buffer.data = data.ctypes.data
            buffer.size = data.nbytes
            buffer.element_size = data.itemsize
            buffer.kind = output_kind if name in outputs else launch.INPUT
        with _lock:
            variant.run(dispatch)
        if dispatch.fault:
            raise KernelFault(self._describe_fault(dispatch, names))
        self.cost = {n: (b.loads, b.bytes_loaded) for n, b in zip(names, buffers, strict=True)}
        self.operations, self.barriers = dispatch.operations, dispatch.barriers

    def _describe_fault(self, dispatch: launch.Dispatch, names: list[str]) -> str:
        place = [self.name]
        if dispatch.fault_line:
            place.append(describe_line(dispatch.fault_line))
        if (slot := dispatch.fault_slot) >= 0:
            place.append(f"`{names[slot]}`" if slot < len(names) else "threadgroup memory")
        return f"{', '.join(place)}: {dispatch.fault.decode()}"
