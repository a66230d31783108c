"""Where mlx-lm's own model computes something other than mlxq's corrected one."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.substitution import Mixin

_ROTARY = "builds another rotary embedding than the config describes"
# What mlx-lm does without each of our mixins; None where one sequence at a time is not affected.
_WITHOUT: dict[str, str | None] = {
    "_AdditiveMask": "lets a prompt's tokens see later ones in sparse attention",
    "_AlwaysCached": "shares keys between layers only when it is given a cache, as in generation",
    "_BiasedRouter": "ignores the routers' biases",
    "_GroupedMask": None,
    "_GroupedNorm": "normalises the mixer's output whole, not group by group",
    "_LongRopeAttention": "uses LongRoPE's long factors for short sequences too",
    "_Scaled": "leaves out a multiplier that the config gives",
    "_UnnormalisedRouter": "weights the chosen experts otherwise",
}


def differences(ours: nn.Module, stock: nn.Module, context: int | None) -> list[str]:
    """Each follows the words "mlx-lm". Corrections to rounding alone are not listed."""
    modules = dict(ours.named_modules())
    found: list[str] = []
    for path, module in stock.named_modules():
        if (own := modules.get(path)) is None:
            continue
        name = type(module).__name__
        found += _missing_mixins(own, context)
        if "rope" not in path.split("."):
            found += [f"takes another {key} in {name}" for key in _unequal(own, module)]
        elif type(own).__name__ == "LongRope":
            continue  # its attention's mixin has said so
        elif type(own).__name__ != name or any(_unequal(own, module)):
            found.append(_ROTARY)
    return list(dict.fromkeys(found))


def _missing_mixins(module: Any, context: int | None) -> Iterator[str]:
    for name in (cls.__name__ for cls in type(module).__mro__ if Mixin in cls.__bases__):
        if name == "_Windowed":
            if context is None or module.window < context:
                yield f"ignores the sliding window, which matters past {module.window:,} tokens"
        elif name == "_GroupedNorm" and module.groups == 1:
            continue
        elif text := _WITHOUT.get(name, f"lacks mlxq's correction to {type(module).__name__}"):
            yield text


def _unequal(own: nn.Module, stock: nn.Module) -> Iterator[str]:
    """The names of the constants in which they differ."""
    ours = {**vars(own), **own}
    for key, theirs in {**vars(stock), **stock}.items():
        value = ours.get(key, theirs)
        if isinstance(theirs, int | float) and key != "_training" and value != theirs:
            yield key
        is_table = isinstance(theirs, mx.array) and key.startswith("_")
        if is_table and (value.shape != theirs.shape or not mx.allclose(value, theirs)):
            yield key
