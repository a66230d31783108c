"""Sizing and quantizing the KV caches that allow it."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import mlx.nn as nn

from mlxq import upstream
from mlxq.arrays import round_up
from mlxq.errors import ArgumentError, brief, warn
from mlxq.model.info import info_of
from mlxq.runtime.options import Options

# Room for this much of the reply is made along with the prompt's.
_REPLY_ROOM = 128


class CachesElsewhere:
    """One item in a list of caches for all that other ranks hold. `kinds` are empty examples."""

    state, nbytes, keys = (), 0, None

    def __init__(self, kinds: list[Any]) -> None:
        self.kinds = kinds


@contextlib.contextmanager
def room_made_at_once(caches: list[Any], prompt: int, reply: float) -> Iterator[None]:
    """Around a cache's first use. Growing it later copies all that it holds."""
    plain = [cache for cache in caches if type(cache) is upstream.KVCache and cache.keys is None]
    for cache in plain:
        cache.step = round_up(prompt + int(min(reply, _REPLY_ROOM)), cache.step)
    try:
        yield
    finally:
        for cache in plain:
            del cache.step


def warn_if_none_quantizes(caches: list[Any], options: Options) -> None:
    others = [kind for c in caches if isinstance(c, CachesElsewhere) for kind in c.kinds]
    if options.kv_bits and not any(map(_allows_quantizing, [*caches, *others])):
        warn("kv_bits has no effect: this model's caches are all sliding or recurrent.")


@contextlib.contextmanager
def quantizing(model: nn.Module, caches: list[Any], options: Options) -> Iterator[None]:
    """Around each call of the model."""
    try:
        yield
    except (AttributeError, TypeError, ValueError) as error:
        if not any(hasattr(cache, "bits") for cache in caches):
            raise
        raise ArgumentError(
            f"{info_of(model).name} cannot attend to a quantized cache ({brief(error)}). "
            "Use no kv_bits."
        ) from error
    quantize_caches(caches, options)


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
