"""`mlxq chat`, in a pseudo-terminal and on a pipe."""

import io
import json
import os
import re

import pexpect
from rich.console import Console

from mlxq.cli.chat_screen import LiveReply
from support.scripted import CUE, scripted_model, thinker
from support.server import PATIENCE
from support.tools import mlxq_command, run_mlxq

SETS_TITLE = "\x1b]0;title\x07"


def test_a_session_in_a_terminal(tmp_path):
    script = [CUE, "<think>", "Pondering", "</think>", f"**Bold** {SETS_TITLE}", "<la> ", "<la> "]
    folder = scripted_model(tmp_path / "model", script, context=10**7)
    program, *arguments = mlxq_command("chat", "--model", folder)
    environment = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "XDG_STATE_HOME": str(tmp_path)}
    if os.uname().sysname == "Darwin":
        environment["HOME"] = str(tmp_path)
    screen = io.StringIO()
    with pexpect.spawn(
        program, arguments, PATIENCE, cwd=tmp_path, env=os.environ | environment, encoding="utf-8"
    ) as terminal:
        terminal.logfile_read = screen

        def enter(keys, awaited):
            terminal.expect_exact(">>>")
            terminal.send(keys + "\r")
            terminal.expect_exact(awaited)

        def interrupt():
            terminal.sendintr()
            terminal.expect(r"\d+ tokens at [\d.]+/s \(stopped\)")

        enter("\x1b[200~first\rsecond\x1b[201~", "<la>")  # a paste
        interrupt()
        enter("\x1b[A", "<la>")  # the line before
        interrupt()
        enter("/retry", "<la>")
        interrupt()
        enter("/load missing.json", "cannot be read")
        enter("/save chat.json", "Saved")
        terminal.expect_exact(">>>")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0
    shown = screen.getvalue()
    assert SETS_TITLE not in shown and r"\x1b]0;title\x07" in shown
    assert "\x1b[1mBold" in shown and "Pondering" in shown and "<think>" not in shown
    messages = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert [message["content"] for message in messages[::2]] == ["first\nsecond"] * 2
    assert messages[3]["content"].startswith(f"**Bold** {SETS_TITLE}<la>")
    (history,) = tmp_path.rglob("chat-history-v1")
    assert "second" in history.read_text() and history.stat().st_mode & 0o077 == 0


def test_commands_on_a_pipe(tmp_path):
    first, second = tmp_path / "a b.json", tmp_path / "second.json"
    lines = [
        "/help",
        "/system Be brief.",
        *["2+2?"] * 5,
        f"/save '{first}'",
        "/reset",
        "/system off",
    ]
    lines += ["//etc", f"/save {second}", f"/load {first}", "/system", "/nonsense", "never sent"]
    folder = thinker(tmp_path / "model")
    done = run_mlxq(
        "chat", "--model", folder, "--context-length", 100, stdin="\n".join(lines).encode()
    )
    assert (done.returncode, done.stdout) == (1, b"It is **four**.\n" * 6)
    for note in (
        b"/retry",
        b"Two and two.",
        b"dropped the oldest",
        b"Loaded 5 turns",
        b"no /nonsense",
    ):
        assert note in done.stderr
    assert b"\nBe brief.\n" in done.stderr
    assert [m["content"] for m in json.loads(second.read_text())["messages"]][:-1] == ["/etc"]


def test_streamed_markdown_loses_and_repeats_nothing():
    reply = "Use List<int>.\nOr &#x202e;\n\n1. one\n\n2. two\n\n```\na\n\nb\n```\n[x](http://y) end"
    console = Console(file=io.StringIO(), width=40)
    view = LiveReply(console)
    for character in reply:
        view.add("", character)
    view.finish()
    words = "Use List<int>. Or &#x202e; 1 one 2 two a b x (http://y) end"
    assert re.sub(r"\s+", " ", console.file.getvalue()).strip() == words


def test_an_escape_sequence_in_an_address_is_shown_as_text():
    console = Console(file=io.StringIO(), width=80)
    view = LiveReply(console)
    view.add("", "<http://a/%1b%5b2J%c2%9b>")
    view.finish()
    assert console.file.getvalue().startswith(r"http://a/\x1b[2J\x9b")
