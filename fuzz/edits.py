"""Turning a fuzzer's bytes into edits of JSON, so that most inputs get past the JSON parser."""

import ast
import re
from pathlib import Path

import mlxq

ODD_VALUES = (
    *(None, True, False, 0, 1, -1, 2, 3, 7, 16, 33, 10**6, 2**31, 2**63, 10**400),
    *(0.0, 0.5, -1.5, 64.0, 1e300, float("inf"), float("nan")),
    *("", "4", "x", "\0", "\ud800", "../x", "(", "re:(", "(.*)*(.*)*!", "a{99999999999}"),
    *([], [0], [-1, 2], [0, 0], [[1]], [None], ["x"], [{}], {}, {"x": 1}, {"x": {}}, {"x": None}),
)


class Choices:
    """Reads decisions from bytes. When they run out, every decision is the first."""

    def __init__(self, data):
        self._data, self._at = data, 0

    def __bool__(self):
        return self._at < len(self._data)

    def take(self, count):
        self._at += count
        return self._data[self._at - count : self._at]

    def below(self, limit):
        return int.from_bytes(self.take(1 if limit <= 256 else 2), "little") % limit

    def among(self, options):
        return options[self.below(len(options))]


def words_in(*patterns):
    """The keys and values that these modules of mlxq mention, which no seed may have."""
    paths = [path for pattern in patterns for path in Path(mlxq.__file__).parent.glob(pattern)]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text())))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    return sorted(t for t in texts if isinstance(t, str) and re.fullmatch(r"\w[\w.:-]+", t))


def edited(value, choices, words, depth=0):
    """A copy of `value` with one thing changed somewhere inside it."""
    action = choices.below(8)
    if isinstance(value, dict) and (action or not depth):
        if action == 1 or not value:
            return value | {choices.among(words): _other(None, choices, words)}
        nested = [key for key, item in value.items() if isinstance(item, dict)]
        key = choices.among(nested if action > 5 and nested else list(value))
        if action == 2:
            return {name: item for name, item in value.items() if name != key}
        if action == 3:
            name = choices.among([odd for odd in ODD_VALUES if isinstance(odd, str)])
            return {name if old == key else old: item for old, item in value.items()}
        return value | {key: edited(value[key], choices, words, depth + 1)}
    if isinstance(value, list) and value and action:
        at = choices.below(len(value))
        middle = [] if action == 1 else [edited(value[at], choices, words, depth + 1)]
        return value[:at] + middle + value[at + (action != 2) :]
    return _other(value, choices, words)


def _other(value, choices, words):
    kind = choices.below(8)
    if kind < 2 and type(value) is int:
        return choices.among((value + 1, value - 1, value * 2, value // 2))
    if kind == 2:
        return choices.among(words)
    if kind == 3:
        return {choices.among(words): choices.among(ODD_VALUES)}
    return choices.among(ODD_VALUES)
