"""`mlxq stdio`, in this process: raw lines, and valid requests with edits."""

import asyncio
import contextlib
import io
import json
import threading
from unittest import mock

import mlxq
from fuzz.edits import Choices, edited, words_in
from mlxq.stdio.channel import Channel
from mlxq.stdio.service import Service
from support.scripted import CUE, END, scripted_model

_SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
_TURN = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
_SAMPLING = {"temp": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "stop": ["x"]}
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1}
_REPLY = {"op": "reply", "id": 2, "session": 1, "text": "Hi"}
_REQUESTS = (
    {"op": "load", "id": 1, "protocol": 1, "model": "m", "dtype": "float32"},
    _REPLY | {"messages": _TURN, "context_length": 40, "thinking": False},
    _REPLY | {"id": 3, "options": {"max_tokens": 3, **_SAMPLING, **_PENALTIES}},
    _REPLY | {"id": 4, "session": 2, "json_schema": json.dumps(_SCHEMA)},
    {"op": "cancel", "id": 2},
    {"op": "close", "id": 5, "session": 1},
)


class _Ended(BaseException):
    """In place of the end of the process."""


class Stdio:
    """Every request gets one last event, in JSON, and every error is one that mlxq meant."""

    words = tuple(f'"{word}"' for word in words_in("stdio/requests.py"))
    _WORDS = words_in("stdio/requests.py", "engine/transcript.py")

    def __init__(self, scratch):
        folder = scripted_model(scratch / "reciter", [CUE, "Hello", END], context=48)
        self._pair = mlxq.load(folder, backend="cpu")
        self.seeds = [json.dumps(request).encode() for request in _REQUESTS]
        self.seeds += [bytes([index, 0]) for index in range(len(_REQUESTS))]

    def __call__(self, data):
        lines = [json.dumps(_REQUESTS[0]).encode(), *self._lines(data)]
        channel = Channel.__new__(Channel)
        channel._input, channel._output = io.BytesIO(b"\n".join(lines)), io.BytesIO()
        channel._lock, messages, errors = threading.Lock(), [], []
        with mock.patch("os._exit", side_effect=_Ended), contextlib.suppress(_Ended):
            channel._read(messages.append)
        service = Service(channel, lambda error: errors.append(error) or str(error))
        with mock.patch("mlxq.load", return_value=self._pair):  # whatever path is asked for
            asyncio.run(self._serve(service, messages))
        for error in errors:
            if not isinstance(error, mlxq.MlxqError):
                raise error
        events = map(json.loads, channel._output.getvalue().splitlines())
        answered = [event.get("id") for event in events if event["event"] != "text"]
        assert all(m["id"] in answered for m in messages if m.get("op") != "cancel")

    def _lines(self, data):
        if data.startswith(b"{"):
            return [data]
        choices, requests = Choices(data), []
        while choices and len(requests) < 3:
            requests.append(choices.among(_REQUESTS))
            for _ in range(choices.below(3)):
                requests[-1] = edited(requests[-1], choices, self._WORDS)
        return [json.dumps(request).encode() for request in requests]

    @staticmethod
    async def _serve(service, messages):
        for message in messages:
            try:
                service._take(message)
            except Exception as error:
                service._fail(message["id"], error)
        while service._tasks:
            await asyncio.wait(list(service._tasks.values()))
        for chat, _ in service._chats.values():
            chat.close()
