"""Arrays that old pickle protocols do not keep as one byte string. They too are read by offset.

Protocols 2 and 3 cut an array of over 1 GiB into slices. Protocol 2 also spells each byte as the
character of that number, in UTF-8, where it takes one or two bytes.
"""

import functools
from dataclasses import dataclass
from io import FileIO

import numpy as np

from mlxq.arrays import HostArray
from mlxq.checkpoint.picklewalk import Span
from mlxq.checkpoint.tensors import Tensor

_STEP = 1024  # characters from one remembered offset to the next
_CHUNK = 1 << 20


@dataclass(frozen=True, slots=True)
class Piece:
    span: Span
    nbytes: int


@dataclass(frozen=True, slots=True)
class PiecedTensor(Tensor):
    """`offset` counts through the pieces' data, and not through the file."""

    pieces: tuple[Piece, ...] = ()

    def _fill(self, file: FileIO, at: int, target: HostArray) -> None:
        remaining, at = target.reshape(-1), self.offset + at
        for piece in self.pieces:
            while remaining.size and at < piece.nbytes:
                count = min(remaining.size, piece.nbytes - at, _CHUNK)
                if piece.span.is_text:
                    remaining[:count] = self._characters(file, piece, at, count)
                else:
                    Tensor._fill(
                        self, file, piece.span.offset + at - self.offset, remaining[:count]
                    )
                remaining, at = remaining[count:], at + count
            at -= piece.nbytes

    def _characters(self, file: FileIO, piece: Piece, at: int, count: int) -> HostArray:
        places = _places(self, piece)
        start, stop = int(places[at // _STEP]), int(places[-(-(at + count) // _STEP)])
        text = np.empty(stop - start, np.uint8)
        Tensor._fill(self, file, start - self.offset, text)
        try:
            data = text.tobytes().decode().encode("latin-1")
        except UnicodeError:
            raise self.damaged("holds text that does not spell bytes") from None
        return np.frombuffer(data, np.uint8)[at % _STEP :][:count]


@functools.lru_cache(maxsize=8)
def _places(tensor: PiecedTensor, piece: Piece) -> HostArray:
    """Where in the file every _STEP-th character begins, and then where the text ends."""
    span, places, count = piece.span, [], 0
    text = Tensor(tensor.name, "U8", (span.length, 1), tensor.path, span.offset)
    for at in range(0, span.length, _CHUNK):
        chunk = text.read_rows(at, min(at + _CHUNK, span.length))
        starts = np.flatnonzero(chunk & 0xC0 != 0x80)
        places.append(span.offset + at + starts[-count % _STEP :: _STEP])
        count += starts.size
    if count != piece.nbytes:
        raise tensor.damaged(f"needs {piece.nbytes:,} bytes, but has {count:,}")
    return np.concatenate([*places, [span.offset + span.length]])
