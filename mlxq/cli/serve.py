"""`mlxq serve`"""

import contextlib
import logging
import sys
from typing import Any

import click

import mlxq
from mlxq.cli.command import Command
from mlxq.cli.options import backend_options
from mlxq.cli.terminal import write_note

_COUNT = click.IntRange(min=1)


def _split(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [item.strip().rstrip("/") for value in values for item in value.split(",") if item]


def _bytes(ctx: click.Context, param: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    number = value.upper().removesuffix("B")
    unit = {"K": 10**3, "M": 10**6, "G": 10**9}.get(number[-1:], 1)
    with contextlib.suppress(ValueError, OverflowError):
        if (count := int(float(number[:-1] if unit > 1 else number) * unit)) >= 0:
            return count
    raise click.BadParameter(f"{value!r} is not a size such as 500MB or 2GB.")


@click.command(cls=Command, context_settings={"show_default": True})
@click.option(
    "--model",
    "models",
    required=True,
    multiple=True,
    metavar="PATH|ID",
    help="A model's folder or hub id. Repeat it to serve several.",
)
@click.option("--revision", help="A branch, tag or commit of a hub model.")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 takes a free one.")
@click.option("--api-key", envvar="MLXQ_API_KEY", show_envvar=True, help="Require this key.")
@click.option(
    "--allowed-hosts",
    multiple=True,
    callback=_split,
    metavar="NAME,...",
    help="Names, besides localhost, that clients may reach the server by.",
)
@click.option(
    "--allowed-origins",
    multiple=True,
    callback=_split,
    metavar="ORIGIN,...",
    help="Web pages that may use the server, such as http://localhost:3000.",
)
@click.option("--decode-concurrency", type=_COUNT, default=16, help="Replies written at once.")
@click.option("--max-requests", type=_COUNT, default=128, help="Running and waiting; then 429.")
@click.option("--max-body-bytes", default="32MB", callback=_bytes, metavar="SIZE", help="Then 413.")
@click.option(
    "--prompt-cache-bytes",
    callback=_bytes,
    metavar="SIZE",
    help="Memory for reusing prompts.  [default: a quarter of what the models leave free]",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(min=-1),
    help="For requests that give none.  [default: no limit for chat, 16 for completions]",
)
@click.option("--temp", type=click.FloatRange(min=0), default=1.0, help="Likewise.")
@click.option("--top-p", type=click.FloatRange(0, 1), default=1.0, help="Likewise.")
@click.option("--top-k", type=click.IntRange(min=0), default=0, help="Likewise.")
@click.option("--min-p", type=click.FloatRange(0, 1), default=0.0, help="Likewise.")
@backend_options
def serve(
    models: tuple[str, ...],
    revision: str | None,
    host: str,
    port: int,
    api_key: str | None,
    allowed_hosts: list[str],
    allowed_origins: list[str],
    decode_concurrency: int,
    max_requests: int,
    max_body_bytes: int,
    prompt_cache_bytes: int | None,
    max_tokens: int | None,
    dtype: Any,
    backend: Any,
    **sampling: Any,
) -> None:
    """Serve models over HTTP, with OpenAI's API."""
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise click.UsageError("--api-key must be ASCII without spaces, and not empty.")
    if revision is not None and len(models) > 1:
        raise click.UsageError("--revision is for a single --model.")

    from mlxq.engine.engine import Engine
    from mlxq.errors import warn
    from mlxq.runtime.options import Options
    from mlxq.server.app import App, Settings
    from mlxq.server.running import Server, bind, url_of

    defaults = Options(-1 if max_tokens is None else max_tokens, **sampling)
    with bind(host, port) as listener:
        url = url_of(listener)
        if not api_key and not url.startswith(("http://127.", "http://[::1]")):
            warn(f"Anyone who can reach {url} can use the models. Set --api-key.")
        _log_to_stderr()
        engines = {}
        for name in dict.fromkeys(models):
            with contextlib.redirect_stdout(sys.stderr):  # some architectures print as they load
                model, tokenizer = mlxq.load(name, dtype, backend, revision=revision)
            engines[name] = Engine(model, tokenizer, decode_concurrency)
        if prompt_cache_bytes is None:
            prompt_cache_bytes = engines[models[0]].free_memory // 4
        settings = Settings(
            defaults=defaults,
            max_requests=max_requests,
            max_body_bytes=max_body_bytes,
            prompt_cache_bytes=prompt_cache_bytes,
            api_key=api_key,
            hosts=[host, *allowed_hosts],
            origins=allowed_origins,
        )
        greeting = f"Serving {', '.join(engines)} at {url}/v1"
        Server(App(engines, settings), lambda: write_note(greeting)).run([listener])


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed log must not fail a request
            write_note(self.format(record))


def _log_to_stderr() -> None:
    levels = {
        "mlxq": logging.INFO,
        "uvicorn.access": logging.INFO,
        "uvicorn.error": logging.WARNING,
    }
    for name, level in levels.items():
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.addHandler(_Notes())
        logger.propagate = False
