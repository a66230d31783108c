"""A pickle of NumPy arrays, walked by offset. Nothing in it is imported, called or loaded.

A pickle is a program for a stack machine. This one knows the instructions that protocols 2 to 5
spend on dicts of arrays, and stands inert records in for the few globals that they name.
"""

import enum
import os
import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from mlxq.errors import FETCH_AGAIN, CheckpointError

MAX_INSTRUCTIONS = 1_000_000  # an array takes about 25
MAX_DEPTH = 32
MAX_NAME_BYTES = 4096
MAX_TEXT_BYTES = 20_000_000


@dataclass(frozen=True, slots=True)
class Span:
    """A byte string, left in the file. Protocol 2 has none, and spells them as text."""

    offset: int
    length: int
    is_text: bool = False


@dataclass(eq=False, slots=True)
class DType:
    code: Any
    byte_order: Any = None


@dataclass(eq=False, slots=True)
class Array:
    """An array as the pickle describes it: no field has been checked."""

    shape: Any = None
    dtype: Any = None
    fortran: Any = None
    data: Any = None


class _Global(enum.Enum):
    RECONSTRUCT = enum.auto()
    FROM_BUFFER = enum.auto()
    NDARRAY = enum.auto()
    DTYPE = enum.auto()
    ORDERED_DICT = enum.auto()
    TUPLE = enum.auto()
    ENCODE = enum.auto()
    BYTES = enum.auto()


_GLOBALS = {
    ("numpy.core.multiarray", "_reconstruct"): _Global.RECONSTRUCT,
    ("numpy._core.multiarray", "_reconstruct"): _Global.RECONSTRUCT,
    ("numpy.core.numeric", "_frombuffer"): _Global.FROM_BUFFER,  # protocol 5
    ("numpy._core.numeric", "_frombuffer"): _Global.FROM_BUFFER,
    ("numpy", "ndarray"): _Global.NDARRAY,
    ("numpy", "dtype"): _Global.DTYPE,
    ("collections", "OrderedDict"): _Global.ORDERED_DICT,
    ("builtins", "tuple"): _Global.TUPLE,
    ("__builtin__", "tuple"): _Global.TUPLE,
    ("_codecs", "encode"): _Global.ENCODE,  # protocol 2's bytes
    ("__builtin__", "bytes"): _Global.BYTES,  # and its empty ones
}

# Instruction -> the bytes of its operand.
_TEXT = {pickle.SHORT_BINUNICODE: 1, pickle.BINUNICODE: 4, pickle.BINUNICODE8: 8}
_BYTES = {pickle.SHORT_BINBYTES: 1, pickle.BINBYTES: 4, pickle.BINBYTES8: 8, pickle.BYTEARRAY8: 8}
_COUNT = {pickle.BININT1: 1, pickle.BININT2: 2}
_GET = {pickle.BINGET: 1, pickle.LONG_BINGET: 4}
_PUT = {pickle.BINPUT: 1, pickle.LONG_BINPUT: 4}
_HINT = {pickle.PROTO: 1, pickle.FRAME: 8}  # neither changes what the rest means

_TUPLES = {pickle.EMPTY_TUPLE: 0, pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False}


def walk(file: BinaryIO, path: Path) -> Any:
    """The pickle's value, made of dicts, lists, tuples, scalars and the records above.

    It may be cyclic or very deep, so never hash, print or recurse into it.
    """
    return _Machine(file, path).run()


class _Machine:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.file, self.path = file, path
        self.size = os.fstat(file.fileno()).st_size
        self.stack: list[Any] = []
        self.below_marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.text_bytes = 0
        self.places: dict[str, Span] = {}  # short text may yet prove to be an array's data

    def run(self) -> Any:
        for _ in range(MAX_INSTRUCTIONS):
            code = self.read(1)
            try:
                if code == pickle.STOP:
                    return self.stack.pop()
                self.step(code)
            except LookupError:  # an empty stack, no mark, or no such entry in the memo
                raise self.malformed("a reference to a value that is not there") from None
        raise self.malformed(f"more than {MAX_INSTRUCTIONS:,} instructions")

    def step(self, code: bytes) -> None:
        if code == pickle.MEMOIZE:
            self.memo[len(self.memo)] = self.stack[-1]
        elif code in _PUT:
            self.memo[self.number(_PUT[code])] = self.stack[-1]
        elif code in _HINT:
            self.read(_HINT[code])
        elif code == pickle.MARK:
            if len(self.below_marks) == MAX_DEPTH:
                raise self.malformed(f"values nested more than {MAX_DEPTH} deep")
            self.below_marks.append(self.stack)
            self.stack = []
        elif code == pickle.BUILD:
            self.set_state(*self.pop(2))
        elif code in (pickle.SETITEM, pickle.SETITEMS):
            self.set_items(self.pop(2) if code == pickle.SETITEM else self.pop_to_mark())
        elif code in (pickle.APPEND, pickle.APPENDS):
            items = self.pop(1) if code == pickle.APPEND else self.pop_to_mark()
            if not isinstance(self.stack[-1], list):
                raise self.malformed("items without a list")
            self.stack[-1].extend(items)
        else:
            value = self.value(code)  # first, since this may replace the stack
            self.stack.append(value)

    def value(self, code: bytes) -> Any:
        if code in _GET:
            return self.memo[self.number(_GET[code])]
        if code in _COUNT:
            return self.number(_COUNT[code])
        if code in _TUPLES:
            return tuple(self.pop(_TUPLES[code]))
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _TEXT:
            return self.text(self.number(_TEXT[code]))
        if code in _BYTES:
            return self.skip(self.number(_BYTES[code]))
        match code:
            case pickle.TUPLE:
                return tuple(self.pop_to_mark())
            case pickle.REDUCE:
                return self.stand_in(*self.pop(2))
            case pickle.EMPTY_DICT:
                return {}
            case pickle.EMPTY_LIST:
                return []
            case pickle.BININT | pickle.LONG1:
                width = 4 if code == pickle.BININT else self.number(1)
                return int.from_bytes(self.read(width), "little", signed=True)
            case pickle.BINFLOAT:
                return struct.unpack(">d", self.read(8))[0]
            case pickle.GLOBAL:
                return self.find_global(self.line(), self.line())
            case pickle.STACK_GLOBAL:
                return self.find_global(*self.pop(2))
        raise self.malformed(f"the unexpected instruction 0x{code.hex()}")

    def find_global(self, module: Any, name: Any) -> _Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise self.malformed("a global without a name")
        if (module, name) not in _GLOBALS:
            raise CheckpointError(
                f"{self.path} is a pickle that refers to {f'{module}.{name}'[:100]!r}, and mlxq "
                "reads only arrays. Nothing in it was run. Use a copy of the model that holds "
                "only weights, from a source that you trust."
            )
        return _GLOBALS[module, name]

    def stand_in(self, function: Any, arguments: Any) -> Any:
        """What takes the place of the result of a call."""
        match function, arguments:
            case _Global.RECONSTRUCT, (_Global.NDARRAY, _, _):
                return Array()
            case _Global.FROM_BUFFER, (data, dtype, shape, "C" | "F" as order):
                return Array(shape, dtype, order == "F", data)
            case _Global.DTYPE, (code, _, _):
                return DType(code)
            case _Global.ORDERED_DICT, ():
                return {}
            case _Global.TUPLE, (tuple() as items,):
                return items
            case _Global.ENCODE, (str() | Span(is_text=True) as text, "latin1"):
                return self.places[text] if isinstance(text, str) else text
            case _Global.BYTES, ():
                return Span(0, 0)
        raise self.malformed("a call that does not make a plain array")

    def set_state(self, target: Any, state: Any) -> None:
        match target, state:
            case Array(), (1, shape, dtype, fortran, data):
                target.shape, target.dtype = shape, dtype
                target.fortran, target.data = fortran, data
            case DType(), tuple() if len(state) > 1:
                target.byte_order = state[1]
            case _:
                raise self.malformed("a state that is not an array's")
        self.stack.append(target)

    def set_items(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if not isinstance(target, dict) or len(items) % 2:
            raise self.malformed("entries without a dict")
        for key, value in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key, str):
                raise self.malformed("a key that is not text")
            if key in target:
                raise self.malformed(f"a second entry named {key[:100]!r}")
            target[key] = value

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def pop_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.below_marks.pop()
        return items

    def read(self, count: int) -> bytes:
        data = self.file.read(count)
        if len(data) < count:
            raise self.truncated()
        return data

    def number(self, width: int) -> int:
        return int.from_bytes(self.read(width), "little")

    def skip(self, length: int) -> Span:
        start = self.file.tell()
        if start + length > self.size:
            raise self.truncated()
        self.file.seek(start + length)
        return Span(start, length)

    def text(self, length: int) -> str | Span:
        if length > MAX_NAME_BYTES:
            return Span(self.skip(length).offset, length, is_text=True)
        self.text_bytes += length
        if self.text_bytes > MAX_TEXT_BYTES:
            raise self.malformed("more text than the names of tensors need")
        place = Span(self.file.tell(), length, is_text=True)
        try:
            text = self.read(length).decode()
        except UnicodeDecodeError:
            raise self.malformed("text that is not UTF-8") from None
        self.places[text] = place
        return text

    def line(self) -> str:
        line = self.file.readline(MAX_NAME_BYTES)
        if len(line) < MAX_NAME_BYTES and not line.endswith(b"\n"):
            raise self.truncated()
        return line[:-1].decode(errors="replace")

    def truncated(self) -> CheckpointError:
        cause = f"is truncated: it ends after {self.size:,} bytes" if self.size else "is empty"
        return CheckpointError(f"{self.path} {cause}. {FETCH_AGAIN}")

    def malformed(self, found: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} is not a pickle of named arrays: by byte {self.file.tell():,} it has "
            f"{found}. {FETCH_AGAIN}"
        )
