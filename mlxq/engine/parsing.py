"""Dividing a reply, as it streams, into reasoning, text and tool calls."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """The markers in one reply. An empty one never matches.

    Attributes:
        think_start: Counts only at the start, so that a reply can mention it.
        text_start: Dropped from the start of a reply that has no reasoning.
        starts_reasoning: The prompt has already opened the reasoning.
        is_one_call: All that follows the reasoning is a call, without markers.
        parse_call: From what is between the markers to `{"name", "arguments"}`, or a list of such.
    """

    think_start: str = ""
    think_end: str = ""
    text_start: str = ""
    starts_reasoning: bool = False
    call_start: str = ""
    call_end: str = ""
    is_one_call: bool = False
    stops_after_call: bool = False
    tool_names: Collection[str] = ()
    parse_call: Callable[[str], Any] = json.loads


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._held = ""
        self._skips_space = syntax.starts_reasoning  # the blank lines that follow a marker
        self.state: Literal["opening", "reasoning", "text", "call"] = (
            "reasoning" if syntax.starts_reasoning else "opening"
        )

    @property
    def call_is_blank(self) -> bool:
        return self.state == "call" and not self._held.strip()

    def feed(self, text: str, last: bool = False) -> Parts:
        """Holds back what may be the start of a marker, unless this is the `last` of the text."""
        self._held += text
        parts, before = Parts(), None
        while self.state != before:
            before = self.state
            if self.state == "opening":
                self._open(last)
            elif self.state == "reasoning":
                passed, ended = self._until(self._syntax.think_end, last)
                parts.reasoning += passed
                if ended:
                    self._begin_answer()
            elif self.state == "text":
                passed, ended = self._until(self._syntax.call_start, last)
                parts.text += passed
                if ended:
                    self.state = "call"
            else:
                self._read_call(parts, last)
        return parts

    def _open(self, last: bool) -> None:
        think, plain, start = self._syntax.think_start, self._syntax.text_start, self._held.lstrip()
        if think and start.startswith(think):
            self._held, self._skips_space = start.removeprefix(think), True
            self.state = "reasoning"
        elif plain and start.startswith(plain):
            self._held = start.removeprefix(plain)
            self._begin_answer()
        elif last or not any(marker.startswith(start) for marker in (think, plain) if marker):
            self._begin_answer()

    def _begin_answer(self) -> None:
        self.state = "call" if self._syntax.is_one_call else "text"

    def _until(self, marker: str, last: bool) -> tuple[str, bool]:
        """The text that is certain to precede `marker`, and whether the marker has come."""
        text = self._held.lstrip() if self._skips_space else self._held
        self._skips_space &= not text
        if marker and marker in text:
            passed, _, self._held = text.partition(marker)
            self._skips_space = True
            return passed, True
        starts = () if last else range(max(len(text) - len(marker) + 1, 0), len(text))
        safe = next((at for at in starts if marker.startswith(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe], False

    def _read_call(self, parts: Parts, last: bool) -> None:
        syntax = self._syntax
        if syntax.call_end and syntax.call_end in self._held:
            body, end, self._held = self._held.partition(syntax.call_end)
        elif last:
            body, end, self._held = self._held, "", ""
        else:
            return
        calls = self._calls_in(body)
        parts.calls += calls
        if not calls:  # nothing that the model wrote is lost, or passed off as a call
            parts.text += syntax.call_start + body + end
        self.state, self._skips_space = "text", bool(calls)

    def _calls_in(self, body: str) -> list[ToolCall]:
        try:
            parsed = self._syntax.parse_call(body)
            calls = []
            for call in parsed if isinstance(parsed, list) else [parsed]:
                arguments = call.get("arguments", call.get("parameters", {}))
                if isinstance(arguments, str):
                    arguments = json.loads(arguments)
                if call["name"] not in self._syntax.tool_names or not isinstance(arguments, dict):
                    return []
                json.dumps(arguments, allow_nan=False)  # some parsers read Python literals
                calls.append(ToolCall(call["name"], arguments))
        except Exception:  # each family's parser fails in its own way
            return []
        return calls
