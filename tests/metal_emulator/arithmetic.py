"""Makes optimised LLVM IR count its arithmetic, in a way that follows the source and not the host.

Each element of an arithmetic, logic, compare, select or float conversion instruction counts one. A
multiply that only feeds an add is fused with it. A SIMD operation counts one, whatever it takes to
emulate. Addressing, moves and changes of integer width are free, and so is naming the upper half
of a word, which clang writes as a shift.
"""

import re
from collections import Counter

DECLARATION = "@emu_operations = external global i64\n"

_OPERATION = re.compile(
    r"  (?P<result>%[\w.]+) = (?:tail )?(?P<op>f?add|f?sub|f?mul|[fus]div|[fus]rem|shl|[la]shr|and"
    r"|x?or|[if]cmp|select|[us]itofp|fpto[us]i|fpext|fptrunc|call(?=[^@]*@llvm\.))\b"
    r"[a-z ]*(?:<(?P<count>\d+) x )?"
)
_UPPER_HALF = re.compile(r"= lshr[a-z ]* i32 \S+, 16\b")
_LOCATION = re.compile(r"!dbg (!\d+)")
_VALUE = re.compile(r"%[\w.]+")


class Origins:
    """The files that an instruction was inlined from."""

    def __init__(self, ir: str) -> None:
        self._nodes = dict(re.findall(r"^(!\d+) = (.*)", ir, re.M))
        self._files: dict[str, frozenset[str]] = {"": frozenset()}

    def _field(self, node: str, name: str) -> str:
        found = re.search(rf'\b{name}: (!\d+|"[^"]*")', self._nodes.get(node, ""))
        return found[1] if found else ""

    def _files_of(self, location: str) -> frozenset[str]:
        if location not in self._files:
            source = self._field(self._field(location, "scope"), "file")
            name = self._field(source, "filename").strip('"').rpartition("/")[2]
            self._files[location] = self._files_of(self._field(location, "inlinedAt")) | {name}
        return self._files[location]

    def include(self, row: str, file: str) -> bool:
        tag = _LOCATION.search(row)
        return file in self._files_of(tag[1] if tag else "")


def count_operations(function: str, origins: Origins) -> str:
    """`function`, with each block adding its operations to `emu_operations` before it ends."""
    mentions = Counter(_VALUE.findall(function))
    narrowed = Counter(re.findall(r"= trunc[a-z ]* i32 (%[\w.]+) to i16", function))
    fusable: set[str] = set()
    rows: list[str] = []
    pending = 0
    for number, row in enumerate(function.splitlines()):
        if "@emu_gather(" in row:
            pending += 1
        elif (m := _OPERATION.match(row)) and not _only_emulates(m["op"], row, origins):
            if m["op"] == "fmul" and mentions[m["result"]] == 2:
                fusable.add(m["result"])
            is_fused = m["op"] in ("fadd", "fsub") and not fusable.isdisjoint(_VALUE.findall(row))
            is_move = _UPPER_HALF.search(row) and mentions[m["result"]] == narrowed[m["result"]] + 1
            if not is_fused and not is_move:
                pending += int(m["count"] or 1)
        elif pending and row.startswith(("  br ", "  ret ", "  switch ", "  unreachable")):
            name = f"%emu.operations{number}"
            rows += [
                f"  {name}.before = load i64, ptr @emu_operations",
                f"  {name}.after = add i64 {name}.before, {pending}",
                f"  store i64 {name}.after, ptr @emu_operations",
            ]
            pending = 0
        rows.append(row)
    return "\n".join(rows)


def _only_emulates(operation: str, row: str, origins: Origins) -> bool:
    if operation in ("fpext", "fptrunc") and origins.include(row, "metal_math"):
        return True  # functions of half are computed in float here
    return origins.include(row, "metal_simdgroup")
