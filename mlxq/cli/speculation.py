"""The flags and figures of speculative decoding."""

from typing import TYPE_CHECKING, Any

import click

import mlxq
from mlxq.cli.options import Function

if TYPE_CHECKING:
    import mlx.nn as nn


def options(function: Function) -> Function:
    draft_model = click.option(
        "--draft-model",
        metavar="PATH|ID",
        help="A smaller model with the same tokenizer, whose guesses are checked several at once.",
    )
    prompt_lookup = click.option(
        "--prompt-lookup", is_flag=True, help="Guess from earlier text, with no second model."
    )
    num_draft_tokens = click.option(
        "--num-draft-tokens",
        type=click.IntRange(min=1),
        help="The most guesses in a step.  [default: 3, or 7 with --prompt-lookup]",
    )
    return draft_model(prompt_lookup(num_draft_tokens(function)))


def is_asked_for(draft_model: str | None, flags: dict[str, Any]) -> bool:
    """Refuses flags that do not go together."""
    if draft_model is not None and flags["prompt_lookup"]:
        raise click.UsageError("Give either --draft-model or --prompt-lookup.")
    asked = draft_model is not None or bool(flags["prompt_lookup"])
    if flags["num_draft_tokens"] and not asked:
        raise click.UsageError("--num-draft-tokens needs --draft-model or --prompt-lookup.")
    return asked


def load_draft(path: str, target: "nn.Module", dtype: Any, backend: Any) -> "nn.Module":
    from mlxq.runtime.speculation import require_rewinding

    require_rewinding(target)  # before the wait for a second model
    return mlxq.load(path, dtype, backend)[0]


def record(chunks: "list[mlxq.Chunk]") -> dict[str, float | None]:
    drafted = chunks[-1].draft_tokens if chunks else 0
    accepted = chunks[-1].accepted_draft_tokens if chunks else 0
    return {
        "draft_tokens": drafted,
        "accepted_draft_tokens": accepted,
        "draft_acceptance": accepted / drafted if drafted else None,
    }


def figures(last: "mlxq.Chunk") -> str:
    accepted, drafted = last.accepted_draft_tokens, last.draft_tokens
    if not drafted:
        return "Drafts: none made"
    return f"Drafts: {accepted} of {drafted} tokens accepted ({accepted / drafted:.0%})"
