"""Adds the runtime's checks to optimised LLVM IR, as text.

A kernel's pointers into buffers are not host addresses. Each access outside thread memory goes
through emu_access, which checks it and returns the host address, so none can skip the checks.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from . import arithmetic
from .errors import HEADER_BASE, CompileError

READ, WRITE, ATOMIC = range(3)  # as in runtime.c
DECLARATIONS = """
@emu_iterations_left = external global i64
declare ptr @emu_access(ptr, i64, i64, i32, i32, i32)
declare void @emu_endless_loop(i32)
declare void @emu_trap(i32)
"""

_BITS = {"half": 16, "bfloat": 16, "float": 32, "ptr": 64}
_SPACE = r"ptr addrspace\((?P<space>\d)\)"
_LOAD_OR_STORE = re.compile(
    r"\s+(?:\S+ = )?(?P<op>load|store) (?:volatile )?"
    r"(?:<(?P<count>\d+) x )?(?P<type>half|bfloat|float|ptr|i\d+)\b"
    rf".*?, {_SPACE} (?P<pointer>.*), align (?P<align>\d+)$"
)
_ATOMIC = re.compile(rf"atomicrmw \w+ {_SPACE} (?P<pointer>.*), \w+ \S+ \w+, align (?P<align>\d+)$")
_BLOCK_OPERATION = re.compile(r"call void @llvm\.mem(?:cpy|move|set)[\w.]*\((.*), i64 (\S+), i1 ")
_BLOCK_OPERAND = re.compile(
    rf"{_SPACE}(?P<attributes>(?: \w+(?:\([^()]*\))?)*?) "
    r"(?P<pointer>[%@][\w.]+|(?:getelementptr|addrspacecast) [\w ]*\((?:[^()]|\([^()]*\))*\))"
)
_ANY_ACCESS = re.compile(
    r"(?:\b(?:load|store) .*, |\b(?:cmpxchg|atomicrmw) .*|call .*@llvm\.mem.*)ptr addrspace"
)
_CAST_TO_THREAD = re.compile(r"addrspacecast ptr addrspace\([13]\) \S+ to ptr$")


class _Access(NamedTuple):
    operand: re.Match[str]  # has the groups `space` and `pointer`
    size: int | str
    align: int | str
    operation: int


def _accesses(code: str) -> Iterator[_Access]:
    if m := _LOAD_OR_STORE.match(code):
        bits = int(m["count"] or 1) * (_BITS.get(m["type"]) or int(m["type"][1:]))
        yield _Access(m, (bits + 7) // 8, m["align"], WRITE if m["op"] == "store" else READ)
    elif m := _ATOMIC.search(code):
        yield _Access(m, m["align"], m["align"], ATOMIC)
    elif m := _BLOCK_OPERATION.search(code):
        # The source first: it is read before the destination is written.
        for operand in reversed(list(_BLOCK_OPERAND.finditer(code, *m.span(1)))):
            align = re.search(r"align (\d+)", operand["attributes"])
            operation = WRITE if operand.start() == m.start(1) else READ
            yield _Access(operand, m[2], align[1] if align else 1, operation)


def _check_accesses(code: str, name: str, line: int) -> list[str]:
    """One instruction -> its checks, then itself on host addresses."""
    accesses = list(_accesses(code))
    if _CAST_TO_THREAD.search(code) or (not accesses and _ANY_ACCESS.search(code)):
        raise CompileError(f"the emulator cannot check this access: {code.strip()}")
    rows = []
    for i, (operand, size, align, operation) in enumerate(accesses):
        space, value = operand["space"], f"%{name}.{i}"
        rows += [
            f"  {value}.in = addrspacecast ptr addrspace({space}) {operand['pointer']} to ptr",
            f"  {value}.host = call ptr @emu_access(ptr {value}.in, i64 {size}, i64 {align}, "
            f"i32 {operation}, i32 {space}, i32 {line})",
            f"  {value} = addrspacecast ptr {value}.host to ptr addrspace({space})",
        ]
        code = code[: operand.start("pointer")] + value + code[operand.end("pointer") :]
    if accesses and accesses[0].operation != ATOMIC:
        # Alignment is checked on the offset; MLX's host memory may be less aligned than Metal's.
        code = re.sub(r"\balign \d+", "align 1", code)
    return [*rows, code]


class _Lines:
    """Source lines of instructions. Code inlined from a library counts as its caller's line."""

    def __init__(self, ir: str) -> None:
        pattern = r"^(!\d+) = (?:distinct )?!DILocation\(line: (\d+)(?:.*inlinedAt: (!\d+))?"
        self._locations = {
            name: (int(line), caller) for name, line, caller in re.findall(pattern, ir, re.M)
        }

    def of(self, row: str) -> int:
        tag = re.search(r"!dbg (!\d+)", row)
        line, caller = self._locations.get(tag[1] if tag else "", (0, ""))
        while line <= HEADER_BASE and caller:
            line, caller = self._locations[caller]
        return line


def _count_iteration(block: str, line: int) -> list[str]:
    """Ends `block` by spending one iteration, and opens a new block for its own branch.

    Inline, because a call in every inner loop makes kernels about three times slower.
    """
    name = f"emu.{block}"
    return [
        f"  %{name}.before = load i64, ptr @emu_iterations_left",
        f"  %{name}.after = sub i64 %{name}.before, 1",
        f"  store i64 %{name}.after, ptr @emu_iterations_left",
        f"  %{name}.spent = icmp eq i64 %{name}.after, 0",
        f"  br i1 %{name}.spent, label %{name}.endless, label %{name}.counted",
        f"{name}.endless:",
        f"  call void @emu_endless_loop(i32 {line})",
        "  unreachable",
        f"{name}.counted:",
    ]


def _may_jump_back(code: str, blocks_so_far: list[str]) -> bool:
    """Every loop has a jump to its own block or an earlier one."""
    if code.startswith("  switch "):  # its targets are on later rows
        return bool(blocks_so_far)
    return code.startswith("  br ") and any(
        target in blocks_so_far for target in re.findall(r"label %([\w.-]+)", code)
    )


def _instrument_function(text: str, lines: _Lines) -> str:
    rows: list[str] = []
    blocks: list[str] = []  # the entry block has no label, and is in no loop
    renamed: dict[str, str] = {}
    for number, row in enumerate(text.splitlines()):
        code = row.partition(", !")[0]
        if not row.startswith("  "):
            blocks += re.findall(r"^([\w.-]+):", row)
            rows.append(row)
        elif "@llvm.ubsantrap" in code:
            rows.append(f"  call void @emu_trap(i32 {lines.of(row)})")
        elif _may_jump_back(code, blocks):
            rows += [*_count_iteration(blocks[-1], lines.of(row)), code]
            renamed[blocks[-1]] = f"emu.{blocks[-1]}.counted"
        elif "addrspace" in code:
            rows += _check_accesses(code, f"emu{number}", lines.of(row))
        else:
            rows.append(code)
    # A phi names the block that jumps to it, which is now the second half of a split block.
    return re.sub(r"(?<=, %)[\w.-]+(?= \])", lambda m: renamed.get(m[0], m[0]), "\n".join(rows))


def instrument(ir: str) -> str:
    lines, origins = _Lines(ir), arithmetic.Origins(ir)
    ir = re.sub(
        r"(?ms)^define .*?^}",
        lambda m: _instrument_function(arithmetic.count_operations(m[0], origins), lines),
        ir,
    )
    # Functions that the optimiser proved pure now have side effects.
    ir = re.sub(r" (?:memory\([^)]*\)|willreturn\b|speculatable\b)", "", ir)
    # The line numbers are in the calls now, and debug information slows code generation.
    return (
        re.sub(r"(?m)^!.*\n|,? ![a-z][\w.]* !\d+", "", ir) + DECLARATIONS + arithmetic.DECLARATION
    )
