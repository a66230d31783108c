"""The programs in examples/ run. The one that needs a server is in test_server.py."""

import re
import runpy
import sys

import pytest

from support.scripted import thinker
from support.tools import ROOT

PRINTED = {
    "async_chats.py": r"France: It is four\nJapan: It is four\nPeru: It is four\n",
    "chat.py": r"It is four\nIt is four\n[1-9]\d+ of \d+ prompt tokens came from the cache.\n",
    "generate.py": r"<think>Two and two.</think>\n\nIt is four\n",
    "structured_output.py": r"mood='(posi|nega)tive' stars=[1-5]\n",
}
EXAMPLES = {path.name for path in (ROOT / "examples").glob("*.py")} - {"openai_tools.py"}


@pytest.mark.parametrize("name", sorted(EXAMPLES))
def test_example(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, str(thinker(tmp_path / "model", "It is four"))])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert re.fullmatch(PRINTED[name], capsys.readouterr().out)
