"""From messages and tools to a request: the chat template, and the markers to expect back."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlxq.engine.engine import Engine
from mlxq.engine.parsing import Syntax
from mlxq.engine.prefixes import shared_length
from mlxq.engine.request import Request
from mlxq.errors import ArgumentError, brief
from mlxq.runtime.grammar import Constraint, call_constraint, schema_constraint
from mlxq.runtime.options import Options
from mlxq.runtime.prompts import Message, prompt_tokens, require_near_context, require_unicode
from mlxq.upstream import TokenizerWrapper

# gpt-oss writes its reasoning and its answer as two messages of one turn.
_HARMONY = Syntax(
    think_start="<|channel|>analysis<|message|>",
    think_end="<|end|><|start|>assistant<|channel|>final<|message|>",
    text_start="<|channel|>final<|message|>",
)


@dataclass(frozen=True)
class Tools:
    """`definitions` are in OpenAI's form. If `required` names any, one of those is called."""

    definitions: list[dict[str, Any]]
    required: Sequence[str] = ()
    parallel: bool = True

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        return {tool["function"]["name"]: tool["function"] for tool in self.definitions}


@dataclass(frozen=True)
class Conversation:
    """`variables` go to the template, such as `enable_thinking`."""

    engine: Engine
    messages: Sequence[Message]
    tools: Tools | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def text(self) -> str:
        return self._render(self.tools, lead_in=True)

    @functools.cached_property
    def tokens(self) -> list[int]:
        """Not yet checked against the context."""
        return self._encode(self.text)

    def request(self, options: Options) -> Request:
        tokenizer = self.engine.tokenizer
        require_near_context(self.text, tokenizer, self.engine.info)
        prompt = prompt_tokens(self.tokens, tokenizer, self.engine.info)
        syntax, constraint = _reasoning_syntax(tokenizer, self.text), None
        if self.tools:
            syntax, constraint = self._with_tools(self.tools, syntax, options)
        elif options.json_schema is not None:
            constraint = schema_constraint(tokenizer, options.json_schema)
        if constraint and not syntax.call_start:  # it leaves no room to open the reasoning
            syntax = dataclasses.replace(syntax, think_start="", text_start="")
        turn_end = None
        if not self.engine.caches_can_be_trimmed:
            turn_end = shared_length(prompt, self._encode(self._render(self.tools, lead_in=False)))
        return Request(
            prompt=prompt, options=options, syntax=syntax, constraint=constraint, turn_end=turn_end
        )

    def _with_tools(
        self, tools: Tools, syntax: Syntax, options: Options
    ) -> tuple[Syntax, Constraint | None]:
        tokenizer, name, functions = self.engine.tokenizer, self.engine.info.name, tools.functions
        if self.text == self._render(None, lead_in=True):
            raise ArgumentError(
                f"The chat template of {name} has no place for tools. "
                "Leave them out, or use a model that was trained to call them."
            )
        syntax = dataclasses.replace(syntax, tool_names=functions.keys())
        if tools.required:
            schemas = {name: _parameters(functions[name]) for name in tools.required}
            syntax = dataclasses.replace(syntax, is_one_call=True)
            return syntax, call_constraint(tokenizer, schemas)
        if options.json_schema is not None:
            raise ArgumentError(
                "A reply that follows a JSON schema cannot call a tool. "
                'Leave one of them out, or set tool_choice to "none" or "required".'
            )
        syntax = dataclasses.replace(syntax, stops_after_call=not tools.parallel)
        return self._with_marked_calls(tools, syntax)

    def _with_marked_calls(self, tools: Tools, syntax: Syntax) -> tuple[Syntax, Constraint | None]:
        tokenizer, name = self.engine.tokenizer, self.engine.info.name
        has_strict = any(function.get("strict") for function in tools.functions.values())
        parser = tokenizer.tool_parser
        if parser and not parser.__module__.endswith(".json_tools"):
            if has_strict:
                raise ArgumentError(
                    f"{name} does not write its tool calls as JSON, so strict cannot be enforced. "
                    'Leave strict out, or set tool_choice to "required".'
                )
            return dataclasses.replace(
                syntax,
                call_start=tokenizer.tool_call_start,
                call_end=tokenizer.tool_call_end,
                parse_call=lambda body: parser(body, tools.definitions),
            ), None
        if not parser and "<tool_call>" not in self.text:
            raise ArgumentError(
                f"mlxq does not know how {name} marks a tool call. "
                'Set tool_choice to "required" or to one function, which works with any markers.'
            )
        syntax = dataclasses.replace(
            syntax, call_start="<tool_call>", call_end="</tool_call>", parse_call=json.loads
        )
        schemas = {
            name: _parameters(function) if function.get("strict") else {"type": "object"}
            for name, function in tools.functions.items()
        }
        return syntax, call_constraint(tokenizer, schemas) if has_strict else None

    def _render(self, tools: Tools | None, lead_in: bool) -> str:
        tokenizer = self.engine.tokenizer
        if not tokenizer.has_chat_template:
            return "".join(message["content"] for message in self.messages)
        variables = {**self.variables, **({"tools": tools.definitions} if tools else {})}
        try:
            return str(
                tokenizer.apply_chat_template(
                    [dict(message) for message in self.messages],
                    add_generation_prompt=lead_in,
                    tokenize=False,
                    **variables,
                )
            )
        except Exception as error:  # a template can raise anything
            raise ArgumentError(
                f"The chat template of {self.engine.info.name} rejects these messages: "
                f"{brief(error)}. Change them."
            ) from error

    def _encode(self, text: str) -> list[int]:
        require_unicode(text)
        tokenizer = self.engine.tokenizer
        return list(tokenizer.encode(text, add_special_tokens=not tokenizer.has_chat_template))


def _parameters(function: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}


def _reasoning_syntax(tokenizer: TokenizerWrapper, prompt: str) -> Syntax:
    if "<|channel|>" in str(tokenizer.chat_template):
        return _HARMONY
    # Some models spell the usual markers in several tokens, where mlx-lm does not look for them.
    start, end = tokenizer.think_start or "<think>", tokenizer.think_end or "</think>"
    return Syntax(
        think_start=start, think_end=end, starts_reasoning=prompt.rstrip().endswith(start)
    )
