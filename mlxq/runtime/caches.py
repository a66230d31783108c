"""Quantizing the KV caches that allow it."""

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
            for width in (cache.keys.shape[-1], cache.values.shape[-1]):
                if width % options.kv_group_size:
                    remedy = "kv_group_size 32" if width % 32 == 0 else "no kv_bits"
                    raise ArgumentError(
                        f"kv_group_size is {options.kv_group_size}, which does not divide this "
                        f"model's head size of {width}. Use {remedy}."
                    )
            caches[index] = cache.to_quantized(options.kv_group_size, options.kv_bits)


def _allows_quantizing(cache: Any) -> bool:
    return type(cache) is upstream.KVCache
