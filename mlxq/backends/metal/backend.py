"""Which product each layer gets on a Mac."""

from collections.abc import Callable

import mlx.core as mx

from mlxq.backends import device
from mlxq.backends.base import Backend, Product, Use
from mlxq.backends.metal import check
from mlxq.backends.metal.builtin import DenseProduct, exact_builtin
from mlxq.backends.metal.chunked import ChunkedProduct, affine_decoder, small_float_decoder
from mlxq.backends.metal.product import MetalProduct
from mlxq.backends.metal.trellis import TrellisProduct, TrellisTable
from mlxq.backends.reference import ReferenceProduct
from mlxq.errors import BackendError, warn
from mlxq.schemes.affine import Affine
from mlxq.schemes.base import Encoding, Weight
from mlxq.schemes.dense import Dense
from mlxq.schemes.small_float import SmallFloat
from mlxq.schemes.trellis import Trellis, TrellisRows

PRODUCTS: dict[type[Encoding], Callable[[Weight], MetalProduct]] = {
    Affine: lambda weight: ChunkedProduct(weight, affine_decoder(weight)),
    SmallFloat: lambda weight: ChunkedProduct(weight, small_float_decoder(weight)),
    Trellis: TrellisProduct,
    TrellisRows: TrellisTable,
}


class MetalBackend(Backend):
    """`automatic` allows MLX's own quantized products, and the fallback when a kernel fails."""

    name = "metal"
    casts_dense_weights = True

    def __init__(self, dtype: mx.Dtype, automatic: bool) -> None:
        super().__init__(dtype)
        self._automatic = automatic
        self._works: dict[str, bool] = {}

    def prepare(self, weight: Weight, use: Use) -> Product:
        if isinstance(weight.encoding, Dense):
            return DenseProduct(weight, self.dtype)
        if self._automatic and (builtin := exact_builtin(weight, self.dtype)):
            return builtin
        product = PRODUCTS[type(weight.encoding)](weight)
        variant = f"{product.variant} {use.value} {self.dtype}"
        if variant not in self._works:
            self._works[variant] = check.has_passed(variant) or self._check(variant, weight, use)
        return product if self._works[variant] else ReferenceProduct(weight)

    def _check(self, variant: str, weight: Weight, use: Use) -> bool:
        fault = check.find_fault(PRODUCTS[type(weight.encoding)], weight, use, self.dtype)
        if fault is None:
            check.record_pass(variant)
            return True
        problem = f"The Metal kernel for {weight.encoding} fails on {device.chip()}: {fault}."
        if not self._automatic:
            remedy = "Use" if device.has_metal() else "Metal needs a Mac with Apple silicon; use"
            raise BackendError(f"{problem} {remedy} the backend 'auto'.")
        if all(self._works.values()):
            warn(f"{problem} Those layers run on the slower reference backend. Please report this.")
        return False
