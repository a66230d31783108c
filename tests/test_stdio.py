"""`mlxq stdio`, as any parent sees it. test_swift.py has the Swift side."""

import asyncio
import contextlib
import json
import os
import subprocess
from types import SimpleNamespace

import pytest

from mlxq.stdio.channel import LARGEST_MESSAGE
from mlxq.stdio.service import Service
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


def served(model, client):
    """Runs `client(send, next_ending)` against a service in this process, with `model` loaded."""

    async def run():
        endings, receivers = asyncio.Queue(), []

        def collect(event, **fields):
            if event not in ("hello", "progress", "text"):
                endings.put_nowait(fields)

        service = Service(SimpleNamespace(send=collect, listen=receivers.append), str)
        running = asyncio.create_task(service.run())
        await asyncio.sleep(0)
        receivers[0]({"op": "load", "id": 0, "protocol": 1, "model": str(model), "backend": "cpu"})
        assert "model" in await endings.get()
        await asyncio.wait_for(client(lambda **request: receivers[0](request), endings.get), 120)
        running.cancel()

    asyncio.run(run())


@pytest.mark.parametrize("read", [None, "При"], ids=["nothing", "a part"])
def test_dropped_turns_stay_dropped_after_a_reply_that_was_not_all_read(tmp_path, read):
    def turn(answer):
        return [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}]

    async def client(send, ending):
        request = {"op": "reply", "session": 1, "text": "Hi", "context_length": 200}
        messages = turn("Hello") * 40
        send(id=1, messages=messages, **request)
        assert (await ending())["usage"]["dropped_turns"] > 20
        send(id=2, messages=messages + (turn(read) if read else []), **request)
        assert (await ending())["usage"]["dropped_turns"] == 0
        send(id=3, messages=turn("Another chat") * 41, **request)
        assert (await ending())["usage"]["dropped_turns"] > 20

    served(reciter(tmp_path / "model"), client)


def test_requests_stay_in_order_across_a_close(tmp_path):
    async def client(send, ending):
        send(op="reply", id=1, session=1, text="Hi")
        send(op="close", id=2, session=1)
        send(op="reply", id=3, session=1, text="loop", options={"max_tokens": 200})
        assert [(await ending())["id"] for _ in range(2)] == [1, 2]
        send(op="reply", id=4, session=1, text="Hi")
        third, fourth = await ending(), await ending()
        assert (third["id"], third["usage"]["generation_tokens"], fourth["id"]) == (3, 200, 4)

    served(reciter(tmp_path / "model"), client)


def test_a_conversation_among_stray_prints(tmp_path, capfd):
    site = on_import_of_mlx(tmp_path, "print('from Python', flush=True); os.write(1, b'from C')")
    with started(site) as engine:
        assert engine.hello["protocols"] == [1]
        model = str(reciter(tmp_path / "model"))
        [refused] = engine.ask(op="load", id=0, protocol=1, model=model, dtype="int3")
        assert refused["kind"] == "argument" and "dtype is 'int3'" in refused["message"]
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
