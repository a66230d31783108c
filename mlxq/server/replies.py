"""From the engine's deltas to OpenAI's objects, whole or as the chunks of a stream."""

import abc
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlxq.engine.request import Delta, Logprobs, Request
from mlxq.runtime.vocabulary import Vocabulary

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass
class _Written:
    """One choice so far."""

    text: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    finish_reason: str | None = None
    tokens: int = 0


class Reply(abc.ABC):
    """Choices are numbered through all the prompts, as OpenAI numbers them."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, vocabulary: Vocabulary, requests: Sequence[Request]) -> None:
        self.requests, self._vocabulary = requests, vocabulary
        self._head = {"id": _new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._choices = [_Written() for request in requests for _ in range(request.choices)]
        self._cached = [0] * len(requests)
        self._has_logprobs = requests[0].logprobs is not None

    @property
    def is_complete(self) -> bool:
        return all(choice.finish_reason for choice in self._choices)

    def add(self, prompt: int, delta: Delta) -> Json | None:
        """Takes in a delta of that prompt's job. Returns its chunk, unless that would be empty."""
        index = prompt * self.requests[0].choices + delta.choice
        written = self._choices[index]
        new = _Written(delta.text, delta.reasoning, finish_reason=delta.finish_reason)
        for call in delta.tool_calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            function = {"name": call.name, "arguments": arguments}
            new.calls.append({"id": _new_id("call_"), "type": "function", "function": function})
        if delta.logprobs:
            new.logprobs.append(self._logprobs(delta.logprobs, written))
        if new.finish_reason == "stop" and (written.calls or new.calls):
            new.finish_reason = "tool_calls"
        chunk = None if new == _Written() else self._chunk(self._added(index, new))
        written.text += new.text
        written.reasoning += new.reasoning
        written.calls += new.calls
        written.logprobs += new.logprobs
        written.finish_reason, written.tokens = new.finish_reason, delta.generation_tokens
        self._cached[prompt] = delta.cached_tokens
        return chunk

    def whole(self) -> Json:
        choices = [self._whole(index, written) for index, written in enumerate(self._choices)]
        return {**self._head, "object": self.whole_object, "choices": choices, **self._usage()}

    def usage_chunk(self) -> Json:
        return self._chunk() | self._usage()

    @abc.abstractmethod
    def opening_chunks(self) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _added(self, index: int, new: _Written) -> Json: ...

    @abc.abstractmethod
    def _whole(self, index: int, written: _Written) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, logprobs: Logprobs, before: _Written) -> Json: ...

    def _chunk(self, *choices: Json) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": list(choices)}

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt) for request in self.requests)
        completion = sum(choice.tokens for choice in self._choices)
        return {
            "usage": {
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": {"cached_tokens": sum(self._cached)},
            }
        }

    def _token(self, token: int, logprob: float) -> Json:
        data = self._vocabulary.bytes_of(token)
        # Escapes, unlike replacement characters, keep different parts of characters apart.
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(data)}


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> Iterator[Json]:
        for index in range(len(self._choices)):
            delta = {"role": "assistant", "content": ""}
            yield self._chunk(self._choice(index, _Written(), delta=delta))

    def _added(self, index: int, new: _Written) -> Json:
        before = len(self._choices[index].calls)
        calls = [{"index": at, **call} for at, call in enumerate(new.calls, before)]
        delta = _present(content=new.text, reasoning_content=new.reasoning, tool_calls=calls)
        return self._choice(index, new, delta=delta)

    def _whole(self, index: int, written: _Written) -> Json:
        content = None if written.calls and not written.text.strip() else written.text
        message = {"role": "assistant", "content": content, "refusal": None}
        extras = _present(reasoning_content=written.reasoning, tool_calls=written.calls)
        return self._choice(index, written, message=message | extras)

    def _choice(self, index: int, written: _Written, **content: Json) -> Json:
        logprobs = {"content": written.logprobs, "refusal": None} if self._has_logprobs else None
        reason = written.finish_reason
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, logprobs: Logprobs, before: _Written) -> Json:
        likeliest = [self._token(*pair) for pair in logprobs.likeliest]
        return self._token(logprobs.token, logprobs.logprob) | {"top_logprobs": likeliest}


class TextReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def echo(self, prompts: Sequence[str]) -> None:
        for index, choice in enumerate(self._choices):
            choice.text = prompts[index // self.requests[0].choices]

    def opening_chunks(self) -> Iterator[Json]:
        for index, echoed in enumerate(self._choices):
            if echoed.text:
                yield self._chunk(self._whole(index, echoed))

    def _added(self, index: int, new: _Written) -> Json:
        return self._whole(index, new)

    def _whole(self, index: int, written: _Written) -> Json:
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        logprobs = {name: [entry[name] for entry in written.logprobs] for name in columns}
        return {
            "index": index,
            "text": written.text,
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": written.finish_reason,
        }

    def _logprobs(self, logprobs: Logprobs, before: _Written) -> Json:
        chosen = self._token(logprobs.token, logprobs.logprob)
        listed = [*(self._token(*pair) for pair in logprobs.likeliest), chosen]
        offset = 0
        if before.logprobs:  # from the tokens, because text may be held back
            offset = before.logprobs[-1]["text_offset"] + before.logprobs[-1]["characters"]
        return {
            "tokens": chosen["token"],
            "token_logprobs": chosen["logprob"],
            "top_logprobs": {entry["token"]: entry["logprob"] for entry in listed},
            "text_offset": offset,
            "characters": sum(byte & 0xC0 != 0x80 for byte in chosen["bytes"]),
        }


def _new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}
