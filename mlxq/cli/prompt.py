"""The prompt, from a flag, a file or a pipe."""

import codecs
import os
import sys
from pathlib import Path

import click

from mlxq.errors import ArgumentError

# UTF-32's marks come first: one of them begins like UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_prompt(text: str | None, file: Path | None) -> str:
    if text is not None and file is not None:
        raise click.UsageError("Give --prompt or --prompt-file, not both.")
    if text is not None and text != "-":
        return text
    if file is not None and str(file) != "-":
        try:
            return _decoded(Path(os.path.expanduser(file)).read_bytes(), str(file))
        except OSError as error:
            raise ArgumentError(
                f"{file} cannot be read: {error.strerror}. Check the path after --prompt-file."
            ) from error
    implicit = text is None and file is None
    data = (
        b"" if sys.stdin is None or (implicit and sys.stdin.isatty()) else sys.stdin.buffer.read()
    )
    if implicit and not data:
        raise click.UsageError("Give a prompt: with --prompt, with --prompt-file, or on a pipe.")
    return _decoded(data, "Standard input")


def _decoded(data: bytes, origin: str) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ArgumentError(
            f"{origin} is not UTF-8 text (at byte {error.start}). Save the prompt as UTF-8."
        ) from error
    if "\0" in text:
        raise ArgumentError(f"{origin} is binary, or UTF-16 without a mark. Save it as UTF-8.")
    # The newline that ends a file, or `echo`'s output, is not part of the prompt.
    return text.replace("\r\n", "\n").removesuffix("\n")
