"""The settings of one generation, checked once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import mlx.nn as nn

from mlxq.errors import ArgumentError

KV_BITS = (2, 3, 4, 5, 6, 8)
KV_GROUP_SIZES = (32, 64, 128)


class OptionArguments(TypedDict, total=False):
    """`Options` as keyword arguments."""

    temp: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    stop: str | Sequence[str]
    json_schema: Mapping[str, Any] | None
    kv_bits: int | None
    kv_group_size: int
    quantized_kv_start: int
    draft_model: nn.Module | None
    num_draft_tokens: int | None
    prompt_lookup: bool


@dataclass(frozen=True)
class Options:
    max_tokens: int = 256
    temp: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    json_schema: Mapping[str, Any] | None = None
    kv_bits: int | None = None
    kv_group_size: int = 64
    quantized_kv_start: int = 0
    draft_model: nn.Module | None = None
    num_draft_tokens: int | None = None
    prompt_lookup: bool = False

    def __post_init__(self) -> None:
        rules = {
            "max_tokens": (_whole(self.max_tokens, -1), "a count, or -1 for no limit"),
            "temp": (_number(self.temp, 0), "a number from 0 up"),
            "top_p": (_number(self.top_p, 0, 1), "a number from 0 to 1"),
            "top_k": (_whole(self.top_k, 0), "a count, or 0 for all tokens"),
            "min_p": (_number(self.min_p, 0, 1), "a number from 0 to 1"),
            "repetition_penalty": (_number(self.repetition_penalty, 1e-6), "a number above 0"),
            "presence_penalty": (_number(self.presence_penalty), "a finite number"),
            "frequency_penalty": (_number(self.frequency_penalty), "a finite number"),
            "seed": (self.seed is None or _whole(self.seed, -(2**63)), "a whole number"),
            "stop": (_texts(self.stop), "text that is not empty, or a list of such"),
            "json_schema": (isinstance(self.json_schema, Mapping | None), "a schema as a dict"),
            "kv_bits": (self.kv_bits in (None, *KV_BITS), f"one of {KV_BITS}"),
            "kv_group_size": (self.kv_group_size in KV_GROUP_SIZES, f"one of {KV_GROUP_SIZES}"),
            "quantized_kv_start": (_whole(self.quantized_kv_start, 0), "a count"),
            "num_draft_tokens": (
                self.num_draft_tokens is None or _whole(self.num_draft_tokens, 1),
                "a count from 1 up",
            ),
            "prompt_lookup": (isinstance(self.prompt_lookup, bool), "True or False"),
        }
        for name, (valid, remedy) in rules.items():
            if not valid:
                raise ArgumentError(f"{name} is {getattr(self, name)!r}. Use {remedy}.")
        if not isinstance(self.draft_model, nn.Module | None):
            kind = type(self.draft_model).__name__
            raise ArgumentError(f"draft_model is a {kind}. Use a model: mlxq.load(path)[0].")
        if self.draft_model is not None and self.prompt_lookup:
            raise ArgumentError("Both draft_model and prompt_lookup are given. Use one of them.")
        if self.json_schema is not None and self.speculates:
            raise ArgumentError("json_schema does not work with speculation. Use one of them.")

    @property
    def speculates(self) -> bool:
        return self.draft_model is not None or self.prompt_lookup

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


def _number(value: object, low: float = -math.inf, high: float = math.inf) -> bool:
    return isinstance(value, int | float) and math.isfinite(value) and low <= value <= high


def _whole(value: object, low: int) -> bool:
    return isinstance(value, int) and value >= low


def _texts(value: object) -> bool:
    texts = [value] if isinstance(value, str) else value
    return isinstance(texts, Sequence) and all(isinstance(text, str) and text for text in texts)
