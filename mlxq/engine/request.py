"""What goes into the engine, and what comes out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import mlx.core as mx

from mlxq.engine.parsing import Syntax, ToolCall
from mlxq.runtime.grammar import Constraint
from mlxq.runtime.options import Options


@dataclass(frozen=True, kw_only=True)
class Request:
    """Checked and tokenized by its caller, so that the engine's thread only computes.

    Attributes:
        choices: How many replies to draw. They share the work of reading the prompt.
        syntax: How a chat reply is marked up. Without one, the prompt is continued as plain text.
        constraint: Governs the text after any reasoning, or else each marked tool call.
        logprobs: How many of the likeliest tokens to report beside each chosen one.
        turn_end: Where the conversation ends in `prompt`, and the template's lead-in begins.
        context_length: A limit below the model's own.
        embed: Gives the embeddings of a prompt that has images.
    """

    prompt: list[int]
    options: Options
    choices: int = 1
    syntax: Syntax | None = None
    constraint: Constraint | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    turn_end: int | None = None
    context_length: int | None = None
    embed: Callable[[], mx.array] | None = None


@dataclass(frozen=True)
class Logprobs:
    """Of the model's own distribution, before temperature, penalties, bias and schema."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What one token adds to one choice. The figures are those of `mlxq.Chunk`."""

    choice: int
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: Logprobs | None = None
    finish_reason: Literal["stop", "length"] | None = None
    cached_tokens: int = 0
    prompt_tps: float = 0.0
    generation_tokens: int = 0
    generation_tps: float = 0.0


# Called on the engine's thread, so it must not block. After an error nothing more comes.
Deliver = Callable[[Delta | Exception], object]
