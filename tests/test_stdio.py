"""`mlxq stdio`, as any parent sees it. test_swift.py has the Swift side."""

import contextlib
import json
import os
import subprocess

import pytest

from mlxq.stdio.channel import LARGEST_MESSAGE
from support.swift_fixtures import reciter
from support.tools import mlxq_command


class Engine:
    def __init__(self, process):
        self.process = process
        while not process.stdout.readline().isspace():
            pass
        self.hello = self.event()

    def event(self):
        return json.loads(self.process.stdout.readline())

    def send(self, **request):
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()

    def ask(self, **request):
        self.send(**request)
        return self.rest()

    def rest(self):
        events = [self.event()]
        while events[-1]["event"] in ("progress", "text"):
            events.append(self.event())
        return events


@contextlib.contextmanager
def started(site=None):
    paths = filter(None, (site and str(site), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(mlxq_command("stdio"), env=environment, **pipes) as process:
        try:
            yield Engine(process)
        finally:
            process.kill()


def on_import_of_mlx(folder, statement):
    (folder / "sitecustomize.py").write_text(
        "import os, sys, threading\n"
        "def hook(event, arguments):\n"
        "    if event == 'import' and arguments[0].partition('.')[0] == 'mlx':\n"
        f"        {statement}\n"
        "sys.addaudithook(hook)\n"
    )
    return folder


def test_a_conversation_among_stray_prints(tmp_path, capfd):
    site = on_import_of_mlx(tmp_path, "print('from Python', flush=True); os.write(1, b'from C')")
    with started(site) as engine:
        assert engine.hello["protocols"] == [1]
        model = str(reciter(tmp_path / "model"))
        loaded = engine.ask(op="load", id=1, protocol=1, model=model, backend="reference")
        assert loaded[-1]["model"]["backend"] == "reference"

        engine.send(op="reply", id=2, session=1, text="loop")
        assert engine.event()["text"] == "tick "
        assert engine.ask(op="cancel", id=2)[-1] == {"event": "cancelled", "id": 2}

        *texts, done = engine.ask(op="reply", id=3, session=1, text="Hi")
        assert "".join(event["text"] for event in texts) == "Привет 東京\n🙂"
        assert done["usage"]["finish_reason"] == "stop"

        [changed] = engine.ask(op="reply", id=4, session=1, text="Hi", thinking=True)
        assert changed["kind"] == "argument"
        assert engine.ask(op="close", id=5, session=1) == [{"event": "done", "id": 5}]
        assert engine.ask(op="reply", id=6, session=1, text="Hi", thinking=True)[-1]["usage"]
    assert "from Python\nfrom C" in capfd.readouterr().err


def test_what_it_does_not_understand_is_refused_and_it_goes_on():
    cases = [
        ({"op": "load", "protocol": 2, "weights": "m"}, "for protocol 2"),
        ({"op": "dance"}, "dance"),
        ({"op": "reply", "session": 1, "text": "Hi", "options": {"heat": 1}}, "options.heat"),
        ({"op": "reply", "session": 1, "text": "Hi"}, "No model is loaded"),
    ]
    with started() as engine:
        for number, (request, words) in enumerate(cases):
            [error] = engine.ask(id=number, **request)
            assert (error["id"], error["kind"]) == (number, "protocol")
            assert words in error["message"]


@pytest.mark.parametrize(
    ("piece", "count", "words"),
    [(b"{\n", 1, "not JSON"), (b"[]\n", 1, "no id"), (b" ", LARGEST_MESSAGE + 1, "over 64 MB")],
)
def test_a_message_that_cannot_be_answered_ends_it(piece, count, words):
    with started() as engine:
        engine.process.stdin.write(piece * count)
        engine.process.stdin.flush()
        assert words in engine.event()["message"]
        assert engine.process.wait() == 1


def test_it_ends_with_its_input_during_a_load(tmp_path):
    ready = tmp_path / "ready"
    os.mkfifo(ready)
    stall = f"open({str(ready)!r}, 'w').close(); threading.Event().wait()"
    with started(on_import_of_mlx(tmp_path, stall)) as engine:
        engine.send(op="load", id=1, protocol=1, model=str(tmp_path))
        ready.read_text()
        engine.process.stdin.close()
        assert engine.process.wait(timeout=120) == 0
