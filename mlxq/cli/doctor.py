"""`mlxq doctor`"""

import json
import sys

import click

from mlxq.cli.command import Command
from mlxq.cli.options import json_option
from mlxq.cli.terminal import write_note, write_result
from mlxq.errors import BackendError


@click.command(cls=Command)
@click.option(
    "--backend",
    type=click.Choice(["auto", "metal", "cpu"]),
    default="auto",
    show_default=True,
    help="Whose kernels to check; auto is the backend that models get.",
)
@click.option(
    "--kernel",
    "kernels",
    multiple=True,
    help="Check only the kernels whose names start with this. Repeatable.",
)
@json_option
def doctor(backend: str, kernels: tuple[str, ...], as_json: bool) -> None:
    """Check every kernel on this machine, and print a block for a bug report."""
    from mlxq.inspection.doctor import as_text, examine

    report = examine(backend, kernels, _progress)
    write_result(json.dumps(report, indent=2) + "\n" if as_json else as_text(report))
    if not report["ok"]:
        raise BackendError(
            report["problem"]
            or "A kernel is wrong on this machine. Please report it with this output, and use "
            "`--backend reference` meanwhile."
        )


def _progress(kernel: str) -> None:
    if sys.stderr.isatty():
        write_note(f"Checking {kernel}...")
