"""`mlxq inspect`"""

import contextlib
import json
import sys

import click

from mlxq.cli.command import Command
from mlxq.cli.options import json_option
from mlxq.cli.terminal import printable, write_result


@click.command(cls=Command)
@click.argument("path", metavar="PATH|ID", required=False)
@click.option("--model", metavar="PATH|ID", help="The same, as the other commands take it.")
@click.option("--revision", help="A branch, tag or commit of a hub model.")
@click.option(
    "--context",
    type=click.IntRange(min=1),
    help="The tokens to count memory for.  [default: 4096, or the model's limit if that is less]",
)
@json_option
def inspect(
    path: str | None, model: str | None, revision: str | None, context: int | None, as_json: bool
) -> None:
    """Show what a model holds and whether it fits, without reading its weights.

    Give a folder, a weight file, a hub id, or a quantizer's manifest on its own.
    """
    source = model if path is None else path
    if source is None or None not in (path, model):
        raise click.UsageError("Name one model.")
    from mlxq.inspection import inspecting, text

    with contextlib.redirect_stdout(sys.stderr):  # some architectures print as they are built
        report = inspecting.inspect(source, context=context, revision=revision)
    write_result(
        json.dumps(report, indent=2) + "\n" if as_json else printable(text.as_text(report))
    )
