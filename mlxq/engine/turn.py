"""One exchange of a chat: fitting it into the context, and reading its reply."""

import bisect
import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from mlxq.engine.conversation import Conversation
from mlxq.engine.request import Deliver, Delta
from mlxq.errors import ContextError, GenerationError

# Room that is kept for a reply of no stated length.
_USUAL_REPLY = 1024


@dataclass(frozen=True, kw_only=True)
class ChatChunk:
    """What one token adds to a reply, and the figures so far.

    Attributes:
        text: The next part of the answer. It may be empty.
        reasoning: The next part of the reasoning, without its markers.
        finish_reason: Set on the last chunk: "stop", "length" or "cancelled".
        prompt_tokens: The conversation's length as the model sees it.
        cached_tokens: How many of those did not have to be read again.
        prompt_tps: Tokens a second for the rest of them.
        generation_tps: Tokens a second after the first; 0 until there is a second.
        dropped_turns: How many more of the oldest turns were left out to make room for this one.
    """

    text: str = ""
    reasoning: str = ""
    finish_reason: Literal["stop", "length", "cancelled"] | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prompt_tps: float = 0.0
    generation_tokens: int = 0
    generation_tps: float = 0.0
    dropped_turns: int = 0


class Turn:
    def __init__(self, question: str, deliver: Deliver) -> None:
        self.question, self.answer = question, ""
        self.latest = ChatChunk()
        self.deliver = deliver
        self.is_worth_keeping = False
        self.stopped: Literal["cancelled", "replaced"] | None = None

    def stop(self, how: Literal["cancelled", "replaced"]) -> None:
        self.stopped = self.stopped or how
        with contextlib.suppress(RuntimeError):  # its event loop may have closed
            self.deliver(Delta(choice=0))  # wakes its reader, however long the step in hand takes

    def read(self, event: Delta | Exception) -> ChatChunk:
        if self.stopped == "replaced":
            raise GenerationError(
                "The chat went on, or was changed, before this reply was read to its end. "
                "Use a Chat for each conversation."
            )
        if self.stopped:
            return dataclasses.replace(
                self.latest, text="", reasoning="", finish_reason="cancelled"
            )
        self.is_worth_keeping = not isinstance(event, Exception)
        if isinstance(event, Exception):
            raise event
        self.answer += event.text
        self.latest = dataclasses.replace(
            self.latest,
            text=event.text,
            reasoning=event.reasoning,
            finish_reason=event.finish_reason,
            cached_tokens=event.cached_tokens,
            prompt_tps=event.prompt_tps,
            generation_tokens=event.generation_tokens,
            generation_tps=event.generation_tps,
        )
        return self.latest


def fit(
    starting_at: Callable[[int], Conversation], turns: range, context: int | None, max_tokens: int
) -> tuple[int, Conversation]:
    """The first of `turns` to show the model, and the conversation from there on."""
    first, conversation = turns[0], starting_at(turns[0])
    if context is None:
        return first, conversation
    reply = min(_USUAL_REPLY if max_tokens < 0 else max_tokens, context // 4)
    if len(conversation.tokens) + reply > context:
        # Dropping a turn means reading all the others again, so it makes room for many to come.
        def is_short(turn: int) -> bool:
            return len(starting_at(turn).tokens) <= context // 2

        first = turns[bisect.bisect_left(turns[:-1], True, key=is_short)]
        conversation = starting_at(first)
    if len(conversation.tokens) > context:
        raise ContextError(
            f"This message and the system prompt take {len(conversation.tokens):,} tokens, and "
            f"the context holds {context:,}. Shorten them."
        )
    return first, conversation
