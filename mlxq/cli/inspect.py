"""`mlxq inspect`"""

import contextlib
import json
import sys

import click

from mlxq.cli.command import Command
from mlxq.cli.terminal import printable, write_result


@click.command(cls=Command)
@click.argument("model", metavar="PATH|ID")
@click.option("--revision", help="A branch, tag or commit of a hub model.")
@click.option(
    "--context",
    type=click.IntRange(min=1),
    help="The tokens to count memory for.  [default: 4096, or the model's limit if that is less]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def inspect(model: str, revision: str | None, context: int | None, as_json: bool) -> None:
    """Show what a model holds and whether it fits, without reading its weights.

    Give a folder, a weight file, a hub id, or a quantizer's manifest on its own.
    """
    from mlxq.inspection import inspecting, text

    with contextlib.redirect_stdout(sys.stderr):  # some architectures print as they are built
        report = inspecting.inspect(model, context=context, revision=revision)
    write_result(
        json.dumps(report, indent=2) + "\n" if as_json else printable(text.as_text(report))
    )
