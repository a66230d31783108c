"""Products on the native kernels. `cpu/product.h` describes the arguments."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlxq.backends.base import Product
from mlxq.backends.cpu.native import Native
from mlxq.backends.reference import ReferenceProduct
from mlxq.schemes.affine import Affine
from mlxq.schemes.base import Encoding, Weight
from mlxq.schemes.dense import Dense

_KERNEL_TYPES = {mx.float32: "kFloat32", mx.float16: "kFloat16", mx.bfloat16: "kBFloat16"}


@dataclass(frozen=True)
class Binding:
    """A scheme's source file, the values that it is compiled with, and its arguments."""

    source: str
    defines: dict[str, int | str]
    inputs: list[mx.array]
    numbers: tuple[float, ...] = ()
    tiled: bool = True  # has `arrange` and `look_up`


def _bind_affine(weight: Weight) -> Binding:
    encoding, arrays = weight.encoding, weight.arrays
    assert isinstance(encoding, Affine)
    offsets = arrays.get("zeros", arrays.get("biases", arrays["scales"]))
    return Binding(
        "affine",
        {"BITS": encoding.bits, "SPAN": min(encoding.group, 32)},
        [arrays["codes"], arrays["scales"], offsets],
        (encoding.group, encoding.zero, "zeros" in arrays, "biases" in arrays),
    )


def _bind_dense(weight: Weight) -> Binding:
    matrix = weight.arrays["codes"]
    return Binding("dense", {"WEIGHT_TYPE": _KERNEL_TYPES[matrix.dtype]}, [matrix], tiled=False)


BINDINGS: dict[type[Encoding], Callable[[Weight], Binding]] = {
    Affine: _bind_affine,
    Dense: _bind_dense,
}


class NativeProduct(Product):
    def __init__(self, weight: Weight, native: Native, may_round: bool) -> None:
        super().__init__(weight)
        binding = BINDINGS[type(weight.encoding)](weight)
        library = native.library(binding.source, **binding.defines)
        self._call = native.call
        self._product = library.address("product")
        self._look_up = library.address("look_up") if binding.tiled else None
        self._arrays = binding.inputs
        self._shape = (weight.rows, weight.stored_rows, weight.columns, weight.experts)
        self._rest = tuple(map(float, (may_round, *binding.numbers)))
        self._numbers = tuple(map(float, (*self._shape, 1, *self._rest)))
        self._unused = mx.array([0], mx.uint32)
        if binding.tiled:
            inputs = [self._unused, self._unused, *self._arrays]
            arrange = library.address("arrange")
            mx.eval(self._call(arrange, inputs, 0, [(1,)], [mx.uint8], self._numbers))

    def multiply(self, x: mx.array) -> mx.array:
        inputs, shape = (x, self._unused, *self._arrays), (*x.shape[:-1], self._shape[0])
        return self._call(self._product, inputs, 1, (shape,), (x.dtype,), self._numbers)[0]

    def multiply_experts(self, x: mx.array, indices: mx.array, is_sorted: bool) -> mx.array:
        inputs, shape = (x, indices, *self._arrays), (*indices.shape, 1, self._shape[0])
        numbers = (*self._shape, indices.size * self.weight.columns // x.size, *self._rest)
        return self._call(self._product, inputs, 1, (shape,), (x.dtype,), numbers)[0]

    def look_up(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        if self._look_up is None:
            return ReferenceProduct(self.weight).look_up(ids, dtype)
        inputs, shape = (self._unused, ids, *self._arrays), (*ids.shape, self.weight.columns)
        return self._call(self._look_up, inputs, 0, (shape,), (dtype,), self._numbers)[0]
