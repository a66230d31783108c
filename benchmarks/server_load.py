"""Load on a real `mlxq serve` process, which this script starts on the loopback interface.

    python benchmarks/server_load.py soak --model MODEL
    python benchmarks/server_load.py scaling --model MODEL

Each exits with 1 if its goal is missed.
"""

import contextlib
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click
import openai
import psutil

SCALING_GOAL = 1.5
MEMORY_GOAL = 1.05  # the last quarter's median RSS over the second quarter's
TOPICS = ("the sea", "a lighthouse keeper", "how bread is made", "the planets", "a long journey")
BAD_BODIES = (
    b'{"prompt": ""}',
    b'{"prompt": "a", "stop": [5]}',
    b'{"prompt": "a", "logit_bias": {"99999999": 1}}',
    b'{"prompt": "a", "max_tokens": "5"}',
    b'{"prompt": "\xff"}',
    b'{"prompt": [',
)


class Server(NamedTuple):
    client: openai.OpenAI
    port: int
    process: psutil.Process


@contextlib.contextmanager
def serving(model: str, *flags: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "mlxq", "serve", "--model", model, "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (port := re.search(r":(\d+)/v1", said := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise click.ClickException(said)
                time.sleep(0.1)
            url = f"http://127.0.0.1:{port[1]}/v1"
            with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
                yield Server(client, int(port[1]), psutil.Process(process.pid))
        finally:
            process.terminate()


def story(number: int, padding: int = 0) -> list[Any]:
    text = f"{number}. Write a long story about {TOPICS[number % len(TOPICS)]}."
    return [{"role": "user", "content": text + " Go slowly." * padding}]


def good_request(server: Server, number: int) -> bool:
    rng = random.Random(number)
    fields: dict[str, Any] = {"model": "any", "messages": story(number, rng.randrange(12))}
    fields |= {"max_tokens": rng.randint(4, 24), "seed": number}
    try:
        if number % 2:
            return bool(server.client.chat.completions.create(**fields).choices[0].finish_reason)
        *_, last = server.client.chat.completions.create(stream=True, **fields)
        return bool(last.choices[0].finish_reason)
    except openai.APIError as error:
        print(f"request {number}: {error}", file=sys.stderr)
        return False


def raw_request(server: Server, body: bytes) -> contextlib.closing[http.client.HTTPConnection]:
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=600)
    connection.request("POST", "/v1/completions", body)
    return contextlib.closing(connection)


def outcome(server: Server, number: int) -> str:
    if number % 5:
        return "good, answered" if good_request(server, number) else "good, FAILED"
    if number % 10:
        with raw_request(server, BAD_BODIES[number // 10 % len(BAD_BODIES)]) as connection:
            return "bad, refused" if connection.getresponse().status == 400 else "bad, FAILED"
    streams = number % 20 == 0
    body = {"prompt": story(number)[0]["content"], "max_tokens": -1, "stream": streams}
    with raw_request(server, json.dumps(body).encode()) as connection:
        if streams:
            connection.getresponse().readline()
        else:
            time.sleep(random.Random(number).random() / 2)
    return "abandoned"


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--model", required=True)
@click.option("--clients", type=click.IntRange(min=1), default=16, show_default=True)
@click.option("--requests", type=click.IntRange(20, 5000), default=500, show_default=True)
@click.option("--prompt-cache-bytes", default="100MB", show_default=True)
def soak(model: str, clients: int, requests: int, prompt_cache_bytes: str) -> None:
    """A fifth of the requests are bad or abandoned. The prompt cache fills during the warm-up."""
    resident: list[int] = []
    with serving(model, "--prompt-cache-bytes", prompt_cache_bytes) as server:

        def measured(number: int) -> str:
            result = outcome(server, number)
            resident.append(server.process.memory_info().rss)
            return result

        with ThreadPoolExecutor(clients) as pool:
            outcomes = Counter(pool.map(measured, range(requests)))
    for name, count in sorted(outcomes.items()):
        print(f"{count:5} {name}")
    size = requests // 4
    quarters = [statistics.median(resident[at * size : (at + 1) * size]) for at in range(4)]
    print("median RSS by quarter:", ", ".join(f"{value / 1e6:.0f} MB" for value in quarters))
    growth = quarters[3] / quarters[1]
    print(f"last / second quarter: {growth:.3f} (the goal is under {MEMORY_GOAL})")
    raise SystemExit(growth >= MEMORY_GOAL or any("FAILED" in name for name in outcomes))


@main.command()
@click.option("--model", required=True)
@click.option("--clients", type=click.IntRange(min=2), default=4, show_default=True)
@click.option("--max-tokens", type=click.IntRange(min=2), default=128, show_default=True)
@click.option("--repeats", type=click.IntRange(min=1), default=3, show_default=True)
def scaling(model: str, clients: int, max_tokens: int, repeats: int) -> None:
    """The token rate of several clients together over that of one, prompts included."""
    with serving(model) as server, ThreadPoolExecutor(clients) as pool:
        numbers = iter(range(10**6))

        def rate(count: int, tokens: int) -> float:
            def generated(number: int) -> int:
                usage = server.client.chat.completions.create(
                    model="any", messages=story(number), max_tokens=tokens, temperature=0
                ).usage
                return usage.completion_tokens if usage else 0

            started = time.perf_counter()
            total = sum(pool.map(generated, [next(numbers) for _ in range(count)]))
            return total / (time.perf_counter() - started)

        rate(clients, 8)  # kernels are compiled on first use
        ratios = []
        for _ in range(repeats):  # in turns, so that a change in the machine's load meets both
            alone, together = rate(1, max_tokens), rate(clients, max_tokens)
            ratios.append(together / alone)
            print(f"1 client: {alone:.1f} tokens/s; {clients} clients: {together:.1f} tokens/s")
    ratio = statistics.median(ratios)
    print(
        f"together / alone: {ratio:.2f} (median of {repeats}; the goal is {SCALING_GOAL} or more)"
    )
    raise SystemExit(ratio < SCALING_GOAL)


if __name__ == "__main__":
    main()
