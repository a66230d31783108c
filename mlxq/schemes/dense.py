"""Weights that a producer left as 16- or 32-bit floats."""

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx

from mlxq.schemes.base import Encoding


@dataclass(frozen=True)
class Dense(Encoding):
    """`codes` are the weights themselves, in the type that they were stored in."""

    row_padding = 1

    @property
    def code_bits(self) -> None:
        return None

    @property
    def label(self) -> str:
        return "float"

    def decode(self, arrays: Mapping[str, mx.array], columns: int) -> mx.array:
        return arrays["codes"].astype(mx.float32)
