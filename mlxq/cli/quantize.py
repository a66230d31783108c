"""`mlxq quantize`"""

from pathlib import Path

import click

from mlxq.cli.command import Command
from mlxq.cli.options import model_options
from mlxq.cli.terminal import write_note

# The keys of WRITERS, which --help must not wait to import.
FORMAT_NAMES = ("jq4", "jq4-i8")


@click.command(cls=Command)
@model_options
@click.option("--format", "format_name", type=click.Choice(FORMAT_NAMES), required=True)
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    required=True,
    help="The folder to write. It must not exist, or be empty.",
)
def quantize(model: str, revision: str | None, format_name: str, output: Path) -> None:
    """Write a float model in another engine's format."""
    from mlxq.writers.quantize import quantize

    quantize(model, format_name, output.expanduser(), revision)
    write_note(f"Wrote {output}")
