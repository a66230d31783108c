"""`mlxq chat`"""

import contextlib
import sys
from typing import Any

import click

import mlxq
from mlxq.cli import ranks
from mlxq.cli.command import Command
from mlxq.cli.options import backend_options, model_options, sampling_options
from mlxq.errors import ArgumentError


@click.command(cls=Command)
@model_options
@click.option("--system-prompt", help="A system message for the chat template.")
@click.option(
    "--context-length",
    type=click.IntRange(min=1),
    help="Drop the oldest turns near this many tokens.  [default: the model's context]",
)
@click.option(
    "--thinking/--no-thinking", default=None, help="For models whose reasoning can be switched."
)
@click.option("--no-history", is_flag=True, help="Do not keep typed lines for later chats.")
@click.option(
    "--max-tokens",
    "-m",
    type=click.IntRange(min=-1),
    help="The most tokens in a reply.  [default: no limit]",
)
@sampling_options
@backend_options
def chat(
    model: str,
    revision: str | None,
    system_prompt: str | None,
    context_length: int | None,
    thinking: bool | None,
    no_history: bool,
    dtype: Any,
    backend: Any,
    **options: Any,
) -> None:
    """Chat with a model. Type /help there for its commands."""
    options = {name: value for name, value in options.items() if value is not None}

    from mlxq.cli.chat_input import make_reader
    from mlxq.cli.chat_loop import COMMANDS, ChatLoop
    from mlxq.cli.chat_screen import Screen
    from mlxq.runtime.options import Options

    try:
        is_greedy = Options(**options).temp == 0  # before the wait for a model
    except ArgumentError as error:
        raise click.UsageError(str(error)) from error
    screen = Screen()
    with screen.loading() as progress, contextlib.redirect_stdout(sys.stderr):
        pair = ranks.load(model, dtype, backend, revision=revision, progress=progress)
    with mlxq.Chat(
        *pair, system_prompt, context_length=context_length, thinking=thinking, **options
    ) as conversation:
        way_out = "/exit" if ranks.are_several() else "Ctrl-D"  # which mlx.launch swallows
        screen.note(f"Chatting with {model}. /help lists the commands, and {way_out} leaves.")
        read = make_reader(COMMANDS, keeps_history=not no_history)
        ChatLoop(conversation, screen, is_greedy).run(read)
