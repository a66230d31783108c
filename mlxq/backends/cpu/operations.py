"""Native stand-ins for attention, norms, rotary embeddings and gates.

Each has the signature of the function that it replaces, and passes on to it any call that the
kernel does not cover, so MLX also remains the judge of what is invalid.
"""

import functools
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from mlxq import upstream
from mlxq.backends.cpu.native import Native

_FLOATS = (mx.float32, mx.float16, mx.bfloat16)


class Operations:
    def __init__(self, native: Native) -> None:
        self._call = native.call
        rowwise = native.library("rowwise")
        self._rms_norm = rowwise.address("rms_norm")
        self._rope = rowwise.address("rope")
        self._swiglu = rowwise.address("swiglu")
        self._attention = native.library("attention").address("attention")

    def substitutes(self) -> dict[str, Any]:
        """By the global names that mlx-lm's modules use. `mx` is a copy with another `fast`."""
        ours = {
            "rms_norm": self.rms_norm,
            "rope": self.rope,
            "scaled_dot_product_attention": self.attention,
        }
        fast = SimpleNamespace(**vars(mx.fast) | ours)
        return {
            "mx": SimpleNamespace(**vars(mx) | {"fast": fast}),
            "scaled_dot_product_attention": self.cached_attention,
            "swiglu": self.swiglu,
        }

    def rms_norm(self, x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
        fits = weight is None or (weight.dtype == x.dtype and weight.shape == x.shape[-1:])
        if not (fits and x.dtype in _FLOATS and x.size and x.ndim):
            return mx.fast.rms_norm(x, weight, eps)
        inputs, numbers = (x, x if weight is None else weight), (eps, float(weight is not None))
        return self._call(self._rms_norm, inputs, 2, (x.shape,), (x.dtype,), numbers)[0]

    def swiglu(self, gate: mx.array, x: mx.array) -> mx.array:
        shape, dtype = gate.shape, gate.dtype
        if not (x.shape == shape and x.dtype == dtype and dtype in _FLOATS and x.size and shape):
            return gate * mx.sigmoid(gate) * x
        return self._call(self._swiglu, (gate, x), 2, (shape,), (dtype,), ())[0]

    def rope(
        self,
        a: mx.array,
        dims: int,
        *,
        traditional: bool,
        base: float | None,
        scale: float,
        offset: int | mx.array,
        freqs: mx.array | None = None,
    ) -> mx.array:
        shape = a.shape
        periods = freqs if base is None else _periods(dims, base) if freqs is None else None
        if not (
            len(shape) == 4
            and a.size
            and a.dtype in _FLOATS
            and 0 < dims <= shape[3]
            and dims % 2 == 0
            and periods is not None
            and periods.shape == (dims // 2,)
            and periods.dtype in _FLOATS
            and (isinstance(offset, int) or offset.size in (1, shape[0]))
        ):
            return mx.fast.rope(
                a, dims, traditional=traditional, base=base, scale=scale, offset=offset, freqs=freqs
            )
        if isinstance(offset, int):
            offsets, numbers = periods, (dims, float(traditional), scale, offset, 0.0)
        else:
            offsets, numbers = offset.astype(mx.int32), (dims, float(traditional), scale, 0.0, 1.0)
        return self._call(self._rope, (a, periods, offsets), 2, (shape,), (a.dtype,), numbers)[0]

    def attention(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        *,
        scale: float,
        mask: str | mx.array | None = None,
        sinks: mx.array | None = None,
    ) -> mx.array:
        if not _attention_fits(q, k, v, mask, sinks):
            return mx.fast.scaled_dot_product_attention(
                q, k, v, scale=scale, mask=mask, sinks=sinks
            )
        batch, heads, length, _ = q.shape
        masks = q
        if isinstance(mask, mx.array):
            masks = mx.broadcast_to(mask, (batch, heads, length, k.shape[2]))
        flags = (isinstance(mask, str), isinstance(mask, mx.array), sinks is not None)
        inputs = (q, k, v, masks, q if sinks is None else sinks)
        shape, numbers = (batch, length, heads, v.shape[3]), (scale, *map(float, flags))
        return self._call(self._attention, inputs, 5, (shape,), (q.dtype,), numbers)[0].swapaxes(
            1, 2
        )

    def cached_attention(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        cache: Any,
        scale: float,
        mask: str | mx.array | None,
        sinks: mx.array | None = None,
    ) -> mx.array:
        if hasattr(cache, "bits"):
            quantized: mx.array = upstream.scaled_dot_product_attention(
                queries, keys, values, cache, scale, mask, sinks
            )
            return quantized
        return self.attention(queries, keys, values, scale=scale, mask=mask, sinks=sinks)


@functools.lru_cache(maxsize=64)
def _periods(dims: int, base: float) -> mx.array:
    return mx.array([float(base) ** (i / dims) for i in range(0, dims, 2)], mx.float32)


def _attention_fits(
    q: mx.array, k: mx.array, v: mx.array, mask: str | mx.array | None, sinks: mx.array | None
) -> bool:
    queries, keys, values = q.shape, k.shape, v.shape
    if not (len(queries) == len(keys) == len(values) == 4 and q.size and k.size and v.size):
        return False
    if isinstance(mask, str):
        mask_fits = mask == "causal" and queries[2] <= keys[2]
    else:
        mask_fits = mask is None or mask.dtype == mx.bool_ or mask.dtype in _FLOATS
    return (
        mask_fits
        and q.dtype in _FLOATS
        and q.dtype == k.dtype == v.dtype
        and keys[:3] == values[:3]
        and (queries[0], queries[3], queries[1] % keys[1]) == (keys[0], keys[3], 0)
        and (sinks is None or (sinks.shape == queries[1:2] and sinks.dtype in _FLOATS))
    )
