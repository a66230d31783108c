"""The choices that a user makes for `mlxq quantize`. --help imports this, so it stays light."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Override:
    """Other settings for the layers whose names contain a match of `pattern`."""

    pattern: re.Pattern[str]
    bits: int
    group_size: int | None = None


@dataclass(frozen=True)
class Settings:
    """None stands for the format's default."""

    bits: float | None = None
    head_bits: int | None = None
    group_size: int | None = None
    overrides: tuple[Override, ...] = ()


@dataclass(frozen=True)
class Choices:
    """Which settings a format has."""

    bits: tuple[float, ...] = ()
    head_bits: tuple[int, ...] = ()
    has_groups: bool = False  # and per-layer overrides


CHOICES = {
    "jq4": Choices(),
    "jq4-i8": Choices(),
    "paddle-fp8": Choices(),
    "paddle-int8": Choices(),
    "uniform-int8": Choices(),
    "autoround": Choices(bits=(2, 3, 4, 8), has_groups=True),
    "exl3": Choices(
        bits=(1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8), head_bits=(1, 2, 3, 4, 5, 6, 7, 8)
    ),
}
