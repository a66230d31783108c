"""Tokens a second that reach a Swift app, as a share of those that reach Python.

    python benchmarks/swift_streaming.py --model MODEL

The goal is at least 0.95. Each side's reader times the same greedy reply, from sending the message
to the end of the stream. The sides take turns, so that a drift in the machine's speed affects both.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click

import mlxq

GOAL = 0.95
PROMPT = "Write a long story about a lighthouse keeper."
PACKAGE = Path(__file__).parent / "swift-rate"

Sample = tuple[str, float]  # the text, and tokens a second


def built_app() -> Path:
    command = ["swift", "build", "--configuration", "release", "--package-path", str(PACKAGE)]
    try:
        subprocess.run(command, stdout=sys.stderr, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise click.ClickException(f"The app was not built ({error}). It needs Swift 6.") from error
    return PACKAGE / ".build" / "release" / "swift-rate"


def in_python(chat: mlxq.Chat) -> Sample:
    with chat:
        started = time.perf_counter()
        chunks = list(chat.stream(PROMPT))
        seconds = time.perf_counter() - started
    return "".join(chunk.text for chunk in chunks), chunks[-1].generation_tokens / seconds


def in_swift(app: subprocess.Popen[bytes]) -> Sample:
    assert app.stdin and app.stdout
    app.stdin.write(f"{PROMPT}\n".encode())
    app.stdin.flush()
    if not (line := app.stdout.readline()):
        raise click.ClickException("The Swift app ended early. Its message is above.")
    sample = json.loads(line)
    return sample["text"], sample["tokens"] / sample["seconds"]


@click.command(help=__doc__)
@click.option("--model", required=True)
@click.option("--tokens", type=click.IntRange(min=1), default=256, show_default=True)
@click.option("--repeats", type=click.IntRange(min=1), default=9, show_default=True)
def main(model: str, tokens: int, repeats: int) -> None:
    command = [str(built_app()), model, str(tokens)]
    pair = mlxq.load(model)
    environment = os.environ | {"MLXQ_EXECUTABLE": sys.executable}
    shares = []
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as app:
        sides: list[Callable[[], Sample]] = [
            lambda: in_python(mlxq.Chat(*pair, max_tokens=tokens)),
            lambda: in_swift(app),
        ]
        for side in sides:  # kernels are compiled on first use
            side()
        for repeat in range(repeats):
            order = -1 if repeat % 2 else 1
            (expected, python), (text, swift) = [side() for side in sides[::order]][::order]
            if text != expected:
                raise click.ClickException("The two sides wrote different text.")
            shares.append(swift / python)
            print(f"Python: {python:.1f} tokens/s; Swift: {swift:.1f}")
    share = statistics.median(shares)
    print(f"Swift / Python: {share:.3f} (median of {repeats}; the goal is at least {GOAL})")
    raise SystemExit(share < GOAL)


if __name__ == "__main__":
    main()
