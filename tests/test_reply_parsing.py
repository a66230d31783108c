"""A reply divides the same way wherever its tokens happen to end."""

import pytest

from mlxq.engine.parsing import ReplyParser, Syntax

MARKERS = {"think_start": "<think>", "think_end": "</think>", "tool_names": ["f"]}
CALLS = MARKERS | {"call_start": "<call>", "call_end": "</call>"}
F = '{"name": "f", "arguments": {"x": 1}}'
CALLED = ("f", {"x": 1})


@pytest.mark.parametrize(
    ("syntax", "reply", "reasoning", "text", "calls"),
    [
        (MARKERS, "\n<think>\na < b</think>\n\nYes <t", "a < b", "Yes <t", []),
        (MARKERS, " Write <think> first.", "", " Write <think> first.", []),
        (MARKERS, "<thin", "", "<thin", []),
        (MARKERS, "<think>cut </th", "cut </th", "", []),
        (MARKERS | {"starts_reasoning": True}, "a</think>b", "a", "b", []),
        (MARKERS | {"text_start": "<final>"}, "<final>b", "", "b", []),
        (MARKERS | {"is_one_call": True}, F, "", "", [CALLED]),
        (CALLS, f"So:<call>{F}</call>\n<call>\n{F}\n</call>", "", "So:", [CALLED] * 2),
        (CALLS, f"<think><call>{F}</call></think>", f"<call>{F}</call>", "", []),
        (CALLS | {"call_end": ""}, f"<call>[{F}, {F}]", "", "", [CALLED] * 2),
        (CALLS, '<call>{"name": "g"}</call> x', "", '<call>{"name": "g"}</call> x', []),
        (CALLS, '<call>{"name": "f", "argu', "", '<call>{"name": "f", "argu', []),
    ],
)
def test_parts_of_a_reply(syntax, reply, reasoning, text, calls):
    for size in range(1, len(reply) + 1):
        parser = ReplyParser(Syntax(**syntax))
        parts = [parser.feed(reply[at : at + size]) for at in range(0, len(reply), size)]
        parts.append(parser.feed("", last=True))
        assert "".join(part.reasoning for part in parts) == reasoning
        assert "".join(part.text for part in parts) == text
        assert [(call.name, call.arguments) for part in parts for call in part.calls] == calls
