"""A real `mlxq serve` process on a free port of the loopback interface."""

import contextlib
import http.client
import json
import re
import subprocess
import time

import openai

from support.tools import mlxq_command

PATIENCE = 120  # seconds: only so that a failure cannot hang the run


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, process, log, key):
        self.process, self.log, self.key = process, log, key

        def port():
            assert process.poll() is None, log.read_text()
            return re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())

        self.port = int(wait_until(port)[1])
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.client = openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, timeout=PATIENCE)

    def send(self, method, path, body=None, **headers):
        """For what the official client would refuse to send. Returns the open connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, data, {"Authorization": f"Bearer {self.key}"} | headers)
        return connection

    def ask(self, *arguments, **headers):
        with contextlib.closing(self.send(*arguments, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def health(self):
        return self.ask("GET", "/health")[1]


@contextlib.contextmanager
def serving(folder, *arguments, key="unused"):
    """The server runs in `folder`, so that models there have short names."""
    log = folder / "server.log"
    with log.open("wb") as file:
        command = mlxq_command("serve", "--port", 0, "--dtype", "float32", *arguments)
        process = subprocess.Popen(command, cwd=folder, stdout=file, stderr=file)
    try:
        server = Server(process, log, key)
        with server.client:
            yield server
    finally:
        process.kill()
        process.wait()
