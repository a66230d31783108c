"""Quantizing the KV caches that allow it."""

import math
from typing import Any

from mlxq import upstream
from mlxq.errors import ArgumentError, warn
from mlxq.runtime.options import Options


def warn_if_none_quantizes(caches: list[Any], options: Options) -> None:
    if options.kv_bits and not any(map(_allows_quantizing, caches)):
        warn("kv_bits has no effect: this model's caches are all sliding or recurrent.")


def quantize_caches(caches: list[Any], options: Options) -> None:
    """Replaces, in place, each cache that has reached `quantized_kv_start`."""
    if not options.kv_bits:
        return
    for index, cache in enumerate(caches):
        if _allows_quantizing(cache) and cache.offset >= max(options.quantized_kv_start, 1):
            # A smaller group serves where the one that was asked for does not divide a head.
            widths = (cache.keys.shape[-1], cache.values.shape[-1])
            group = math.gcd(options.kv_group_size, *widths)
            if group < 32:
                raise ArgumentError(
                    f"A cache is quantized in groups of at least 32, which do not divide this "
                    f"model's head size of {widths[0]}. Use no kv_bits."
                )
            caches[index] = cache.to_quantized(group, options.kv_bits)


def _allows_quantizing(cache: Any) -> bool:
    return type(cache) is upstream.KVCache
