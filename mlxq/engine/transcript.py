"""A chat's messages, and the file that they are saved in."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlxq.errors import ArgumentError, OutputError, brief

FORMAT, VERSION = "mlxq-chat", 1
_LARGEST_FILE = 64 << 20

Messages = list[dict[str, str]]


def checked_messages(messages: object) -> Messages:
    """A copy of them: a system message or none, and then whole turns."""
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise ArgumentError('messages must be a list of {"role": ..., "content": ...}.')
    copies, expected = [], "user"
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, Mapping) and isinstance(message.get("content"), str)):
            raise ArgumentError(f'Message {number} has no text. Give it a string as "content".')
        role = message.get("role")
        if role == expected:
            expected = "assistant" if role == "user" else "user"
        elif (number, role) != (1, "system"):
            raise ArgumentError(
                f"Message {number} has the role {role!r}. After any system message, "
                f"user and assistant take turns, so use {expected!r}."
            )
        copies.append({"role": str(role), "content": message["content"]})
    if expected != "user":
        raise ArgumentError("The last message has no reply. Leave it out, and send it instead.")
    return copies


def save_messages(path: str | os.PathLike[str], messages: Messages) -> None:
    record = {"format": FORMAT, "version": VERSION, "messages": messages}
    try:
        data = (json.dumps(record, indent=2, ensure_ascii=False) + "\n").encode()
        target = Path(os.path.realpath(os.path.expanduser(path)))
        if target.exists() and not target.is_file():
            raise OutputError(f"{path} is not a file. Give a name such as chat.json.")
        handle, scratch = tempfile.mkstemp(prefix=".mlxq-chat-", dir=target.parent)
        try:
            with open(handle, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(handle)
            os.replace(scratch, target)
        finally:
            Path(scratch).unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or brief(error)
        raise OutputError(f"{path} cannot be written: {cause}. Choose another path.") from error


def load_messages(path: str | os.PathLike[str]) -> Messages:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or brief(error)
        raise ArgumentError(f"{path} cannot be read: {cause}. Check the path.") from error
    remedy = "Give a file that mlxq saved."
    if len(data) > _LARGEST_FILE:
        raise ArgumentError(
            f"{path} is over {_LARGEST_FILE >> 20} MB, too much for a chat. {remedy}"
        )
    try:
        record = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not JSON: {brief(error)}. {remedy}") from error
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ArgumentError(f"{path} is not a saved chat. {remedy}")
    if record.get("version") != VERSION:
        raise ArgumentError(
            f"{path} is a chat of version {record.get('version')!r}, and this mlxq reads version "
            f"{VERSION}. Upgrade mlxq."
        )
    try:
        return checked_messages(record.get("messages"))
    except ArgumentError as error:
        raise ArgumentError(f"{path} is damaged. {error}") from error
