"""A text's tokens, made in pieces and kept in a temporary file, so that any length fits."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np

from mlxq.arrays import HostArray
from mlxq.upstream import TokenizerWrapper

# Characters on each side of a cut that a tokenizer is shown, which is far more than it looks at.
_MARGIN = 512
_MOST_TRIES = 64
_WORD_END = re.compile(r"(?<=\S)\s")
_TYPE = np.dtype(np.int32)


class Tokens:
    """`start` is what the tokenizer puts before any text: a start token, or nothing."""

    def __init__(
        self, pieces: Iterable[str], tokenizer: TokenizerWrapper, most: int | None, file: IO[bytes]
    ) -> None:
        def encode(text: str) -> list[int]:
            return list(tokenizer.encode(text, add_special_tokens=False))

        bos = tokenizer.bos_token_id
        self.start: list[int] = [bos] if tokenizer.encode("a")[:1] == [bos] else []
        self.count, self.largest, self._file = 0, max(self.start, default=0), file
        digest = hashlib.sha256(repr(self.start).encode())
        for ids in encoded(pieces, encode):
            ids = ids if most is None else ids[: most - self.count]
            data = np.array(ids, _TYPE).tobytes()
            file.write(data)
            digest.update(data)
            self.count, self.largest = self.count + len(ids), max([self.largest, *ids])
            if self.count == most:
                break
        self.digest = digest.digest()

    def windows(self, context: int) -> Iterator[HostArray]:
        """At most `context` tokens each, of which the first is given and the rest are predicted."""
        self._file.seek(0)
        while data := self._file.read((context - len(self.start)) * _TYPE.itemsize):
            window = np.concatenate([np.array(self.start, _TYPE), np.frombuffer(data, _TYPE)])
            if window.size > 1:
                yield window

    def predicted(self, context: int) -> int:
        return self.count if self.start else self.count - -(-self.count // context)


def encoded(pieces: Iterable[str], encode: Callable[[str], list[int]]) -> Iterator[list[int]]:
    """The tokens that `encode` would give for all of `pieces` joined.

    Each stretch is encoded after the end of the one before, since many tokenizers treat the start
    of a text differently.
    """
    before, pending = "", ""

    def following(text: str) -> list[int]:
        known, ids = encode(before), encode(before + text)
        return ids[len(known) :] if ids[: len(known)] == known else encode(text)

    for piece in pieces:
        pending += piece
        if len(pending) >= 4 * _MARGIN:
            cut = _clean_cut(pending, encode)
            yield following(pending[:cut])
            before, pending = pending[cut - _MARGIN : cut], pending[cut:]
    yield following(pending)


def _clean_cut(text: str, encode: Callable[[str], list[int]]) -> int:
    """A place near the end that no token spans."""
    last = len(text) - _MARGIN
    word_ends = [match.start() for match in _WORD_END.finditer(text, last - _MARGIN, last)]
    for cut in itertools.chain(word_ends[-_MOST_TRIES:], range(last - _MOST_TRIES, last)):
        known = encode(text[cut - _MARGIN : cut])
        if encode(text[cut - _MARGIN : cut + _MARGIN])[: len(known)] == known:
            return cut
    return last
