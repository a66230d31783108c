"""Hub ids, against a small stand-in for the hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from support.folders import model_of
from support.tools import run_mlxq

COMMIT = "c0ffee" + "0" * 34
UNNEEDED = ("modeling.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, urlsplit(self.path).path
        if "acme/gated" in path:
            return self.reply(403, b"", **{"X-Error-Code": "GatedRepo"})
        if "acme/tiny" not in path:
            return self.reply(404, b"", **{"X-Error-Code": "RepoNotFound"})
        if "v1" not in path and COMMIT not in path:
            return self.reply(404, b"", **{"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            tree = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "acme/tiny", "sha": COMMIT, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        name = path.split("/", 5)[5]
        self.server.fetched.add(name)
        tag = hashlib.sha1(files[name]).hexdigest()
        self.reply(200, files[name], **{"ETag": f'"{tag}"', "X-Repo-Commit": COMMIT})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {path.name: path.read_bytes() for path in model_of("jq4-granite").iterdir()}
    server.files |= dict.fromkeys(UNNEEDED, b"not needed")
    server.fetched = set()
    endpoint = f"http://127.0.0.1:{server.server_port}"

    def generate(*arguments, **environment):
        environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
        return run_mlxq("generate", "-p", "Hi", "-m", 2, "--model", *arguments, **environment)

    server.generate, server.endpoint = generate, endpoint
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_needed_files_are_fetched_and_the_cache_serves_offline(hub):
    online = hub.generate("acme/tiny", "--revision", "v1")
    assert online.returncode == 0, online.stderr
    assert "model-00001.safetensors" in hub.fetched and hub.fetched.isdisjoint(UNNEEDED)
    assert b"100%" in online.stderr
    offline = hub.generate("acme/tiny", "--revision", "v1", HF_HUB_OFFLINE="1")
    assert (offline.returncode, offline.stdout) == (0, online.stdout)


def test_a_download_reports_its_bytes(hub, tmp_path):
    code = "import mlxq; mlxq.load('acme/tiny', revision='v1', progress=print)"
    environment = {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)
    calls = [line.split() for line in printed.splitlines()]
    done = [int(count) for stage, count, _ in calls if stage == b"download"]
    assert done == sorted(done) and calls[-1][0] == b"load"
    assert (
        len(hub.files["model-00001.safetensors"]) <= done[-1] <= sum(map(len, hub.files.values()))
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["acme/gated"], b"is gated"),
        (["acme/missing"], b"does not exist"),
        (["acme/tiny", "--revision", "v9"], b"no revision v9"),
    ],
)
def test_a_model_that_cannot_be_fetched(hub, arguments, cause):
    done = hub.generate(*arguments)
    assert done.returncode == 1 and cause in done.stderr and b"Traceback" not in done.stderr
