"""Giving one model a backend's faster functions, without changing anything else in the process.

mlx-lm's modules reach attention, norms and the like through global names. Each such module gets a
subclass whose methods are the same code, run against a copy of those globals.
"""

from collections.abc import Mapping
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq import upstream

# Only these very objects are replaced: one architecture's own `swiglu` may be another function.
_ORIGINALS = {
    "mx": mx,
    "scaled_dot_product_attention": upstream.scaled_dot_product_attention,
    "swiglu": upstream.swiglu,
}


def substitute(model: nn.Module, substitutes: Mapping[str, Any]) -> None:
    subclasses: dict[type, type] = {}
    for module in model.modules():
        original = type(module)
        if original not in subclasses:
            subclasses[original] = _subclass(original, substitutes)
        object.__setattr__(module, "__class__", subclasses[original])


def _subclass(original: type, substitutes: Mapping[str, Any]) -> type:
    members: dict[str, Any] = {}
    for base in reversed(original.__mro__[: original.__mro__.index(nn.Module)]):
        members |= vars(base)
    methods = {
        name: rebound
        for name, member in members.items()
        if isinstance(member, FunctionType) and (rebound := _rebound(member, substitutes))
    }
    if not methods:
        return original
    return type(original.__name__, (original,), methods | {"__module__": original.__module__})


def _rebound(function: FunctionType, substitutes: Mapping[str, Any]) -> FunctionType | None:
    used, scope = function.__code__.co_names, function.__globals__
    replaced = {
        name: substitute
        for name, substitute in substitutes.items()
        if name in used and (name != "mx" or "fast" in used) and scope.get(name) is _ORIGINALS[name]
    }
    if not replaced:
        return None
    copy = FunctionType(
        function.__code__, scope | replaced, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
