"""Rewrites the table in docs/formats.md from the registry of formats."""

import re
from pathlib import Path

from mlxq.formats.registry import FORMATS
from mlxq.writers.quantize import WRITERS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "formats.md"
_HEADING = "| Format | What is read | `quantize --format` | Checked against |\n|---|---|---|---|\n"


def table() -> str:
    rows = []
    for entry in FORMATS:
        writers = ", ".join(f"`{name}`" for name in WRITERS if name.startswith(entry.name))
        rows.append(f"| {entry.title} | {entry.reads} | {writers} | {entry.verified} |\n")
    return _HEADING + "".join(rows)


def with_table(page: str) -> str:
    return re.sub(re.escape(_HEADING) + r"(\|.*\n)*", lambda _: table(), page)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
