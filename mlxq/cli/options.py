"""Flags that several commands have. Those that mlx-lm also has keep its spelling."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Function = TypeVar("Function", bound=Callable[..., Any])


def _all(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


model_options = _all(
    click.option("--model", required=True, metavar="PATH|ID", help="A model's folder or hub id."),
    click.option("--revision", help="A branch, tag or commit of a hub model."),
)

json_option = _all(
    click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
)

backend_options = _all(
    click.option(
        "--dtype",
        type=click.Choice(["float16", "bfloat16", "float32"]),
        help="The activations' type.  [default: the model's own on Metal; on a CPU float32, "
        "rounded to 8 bits for integer products]",
    ),
    click.option(
        "--backend",
        type=click.Choice(["auto", "metal", "cpu", "reference"]),
        default="auto",
        show_default=True,
        help="auto takes the fastest that works; the others never fall back.",
    ),
)

sampling_options = _all(
    click.option("--temp", type=click.FloatRange(min=0), help="Temperature.  [default: 0, greedy]"),
    click.option("--top-p", type=click.FloatRange(0, 1), help="Sample within this probability."),
    click.option("--top-k", type=click.IntRange(min=0), help="Sample among this many tokens."),
    click.option(
        "--min-p", type=click.FloatRange(0, 1), help="Drop tokens below this share of the best."
    ),
    click.option(
        "--repetition-penalty",
        type=click.FloatRange(min=0, min_open=True),
        help="Above 1, discourages recent tokens.",
    ),
    click.option("--presence-penalty", type=float, help="Subtracted once from recent tokens."),
    click.option("--frequency-penalty", type=float, help="Subtracted for each recent use."),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
    click.option("--stop", multiple=True, help="End the reply before this text. Repeatable."),
    click.option("--kv-bits", type=click.Choice([2, 3, 4, 5, 6, 8]), help="Quantize the KV cache."),
    click.option("--kv-group-size", type=click.Choice([32, 64, 128]), help="[default: 64]"),
    click.option(
        "--quantized-kv-start",
        type=click.IntRange(min=0),
        help="Quantize the cache from this length on.  [default: 0]",
    ),
)

generation_options = _all(
    click.option(
        "--max-tokens",
        "-m",
        type=click.IntRange(min=-1),
        default=256,
        show_default=True,
        help="The most tokens to generate; -1 for no limit.",
    ),
    sampling_options,
)
