"""`mlxq bench`"""

import json
import sys
from typing import Any

import click

from mlxq.cli.command import Command
from mlxq.cli.options import backend_options
from mlxq.cli.terminal import write_note, write_result


@click.command(cls=Command)
@click.option("--kernels", is_flag=True, help="Time each scheme beside mx.quantized_matmul.")
@click.option(
    "--rows",
    type=click.IntRange(1, 4096),
    multiple=True,
    help="With --kernels: rows of activations. Repeatable.  [default: 1]",
)
@click.option(
    "--scheme",
    "schemes",
    multiple=True,
    help="With --kernels: only schemes whose names start with this. Repeatable.",
)
@backend_options
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def bench(
    kernels: bool,
    rows: tuple[int, ...],
    schemes: tuple[str, ...],
    dtype: Any,
    backend: Any,
    as_json: bool,
) -> None:
    """Measure the kernels on this machine."""
    from mlxq.bench.kernels import measure_kernels
    from mlxq.bench.samples import Sizes
    from mlxq.bench.text import as_text
    from mlxq.bench.timing import Timer

    report = measure_kernels(backend, dtype, rows or (1,), schemes, Sizes(), Timer(), _progress)
    write_result(json.dumps(report, indent=2) + "\n" if as_json else as_text(report))


def _progress(subject: str) -> None:
    if sys.stderr.isatty():
        write_note(f"Timing {subject}...")
