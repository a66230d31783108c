"""The two failures, and the line numbering that lets them point into a kernel."""

# Each part of a kernel is numbered from its own base, so one integer names part and line.
# Smaller numbers belong to included files.
LINES_PER_PART = 100_000
HEADER_BASE = LINES_PER_PART
SOURCE_BASE = 2 * LINES_PER_PART


class CompileError(RuntimeError):
    """Metal would refuse this source, or the emulator cannot check it."""


class KernelFault(RuntimeError):
    """The kernel did something that is undefined or refused on a GPU."""


def describe_line(line: int) -> str:
    if line > SOURCE_BASE:
        return f"source:{line - SOURCE_BASE}"
    if line > HEADER_BASE:
        return f"header:{line - HEADER_BASE}"
    return f"line {line} of an included file"
