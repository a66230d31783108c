"""Many tensor names as a few patterns, such as `model.layers.{0-31}.mlp.{gate_proj,up_proj}`."""

import itertools
from collections.abc import Iterable

_Pattern = tuple[tuple[str, ...], ...]  # the choices for each part of a name


def compact(names: Iterable[str]) -> list[str]:
    """Patterns that spell exactly `names`, in the order in which they first appear."""
    split = (name.split(".") for name in dict.fromkeys(names))
    patterns: list[_Pattern] = [tuple((part,) for part in parts) for parts in split]
    longest = max(map(len, patterns), default=0)
    for axis in reversed(range(longest)):
        patterns = _merged(patterns, axis, numbers=True)
    for axis in (-1, -2):
        patterns = _merged(patterns, axis, numbers=False)
    return [".".join(map(_spelled, pattern)) for pattern in patterns]


def _merged(patterns: list[_Pattern], axis: int, numbers: bool) -> list[_Pattern]:
    """Joins the patterns that differ only in one part."""
    groups: dict[tuple[_Pattern, _Pattern | None], list[str]] = {}
    for pattern in patterns:
        at = axis if axis >= 0 else len(pattern) + axis
        if 0 < at < len(pattern) and _is_number(pattern[at][0]) == numbers:
            groups.setdefault((pattern[:at], pattern[at + 1 :]), []).extend(pattern[at])
        else:
            groups[pattern, None] = []
    return [
        before if after is None else (*before, tuple(choices), *after)
        for (before, after), choices in (
            (key, sorted(choices, key=int if numbers else str)) for key, choices in groups.items()
        )
    ]


def _is_number(part: str) -> bool:
    return part.isdecimal() and len(part) < 10 and part == str(int(part))


def _spelled(choices: tuple[str, ...]) -> str:
    if len(choices) == 1:
        return choices[0]
    if not _is_number(choices[0]):
        return "{" + ",".join(choices) + "}"
    spans = []
    for _, run in itertools.groupby(enumerate(choices), lambda item: int(item[1]) - item[0]):
        first, *rest = (number for _, number in run)
        spans.append(f"{first}-{rest[-1]}" if rest else first)
    return "{" + ",".join(spans) + "}"
