"""Lines of JSON on stdin and stdout, which nothing else in the process can reach."""

import json
import os
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from mlxq.errors import brief

LARGEST_MESSAGE = 64 << 20

Message = dict[str, Any]


class Channel:
    """Ends the process when the parent goes: nobody is left to want what it is doing."""

    def __init__(self) -> None:
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        # By descriptor, so that native code and child processes are diverted too.
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        self._write(b"\n")  # ends whatever was printed while Python started

    def send(self, event: str, **fields: object) -> None:
        line = json.dumps({"event": event, **fields}, ensure_ascii=False, allow_nan=False)
        self._write(line.encode("utf-8", "replace") + b"\n")

    def listen(self, receive: Callable[[Message], object]) -> None:
        """On a thread of its own, so that the end of input is seen during a load too."""
        threading.Thread(target=self._read, args=(receive,), daemon=True).start()

    def _read(self, receive: Callable[[Message], object]) -> NoReturn:
        while line := self._line():
            if len(line) > LARGEST_MESSAGE:
                self._refuse(f"A message is over {LARGEST_MESSAGE >> 20} MB. Send less text.")
            try:
                message = json.loads(line)
            except (ValueError, RecursionError) as error:
                self._refuse(f"A message is not JSON: {brief(error)}. Send one object a line.")
            if not isinstance(message, dict) or type(message.get("id")) is not int:
                self._refuse('A message has no id. Send an object with a whole number as "id".')
            receive(message)
        os._exit(0)

    def _line(self) -> bytes:
        try:
            return self._input.readline(LARGEST_MESSAGE + 1)
        except OSError:  # a socket is reset if its other end closes with events unread
            return b""

    def _write(self, data: bytes) -> None:
        with self._lock:
            try:
                self._output.write(data)
                self._output.flush()
            except OSError:
                os._exit(0)

    def _refuse(self, why: str) -> NoReturn:
        """With no id to answer to, its sender would wait for ever if the process went on."""
        self.send("error", kind="protocol", message=why)
        os._exit(1)
