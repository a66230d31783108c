"""`mlxq stdio`"""

import traceback

import click

from mlxq.cli.command import Command, explained
from mlxq.errors import MlxqError


@click.command(cls=Command)
def stdio() -> None:
    """Run chats for another program, such as a Swift app.

    Requests and events are lines of JSON on stdin and stdout. It exits when stdin closes.
    """
    from mlxq.stdio.channel import Channel

    channel = Channel()  # before any import that might print

    import asyncio

    from mlxq.stdio.service import Service

    asyncio.run(Service(channel, _explain).run())


def _explain(error: Exception) -> str:
    if not isinstance(error, MlxqError):  # an app's user has no way to give --debug
        traceback.print_exception(error)
    return explained(error)
