"""Each rank's weights and peak memory, against those of one process. Ranks run on the loopback.

python benchmarks/ranks.py [--model PATH|ID] [--ranks 2]
"""

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from mlxq.checkpoint.folder import open_checkpoint
from mlxq.checkpoint.hub import locate
from models import LARGE

PROMPT = "Name three rivers."


def free_addresses(count: int) -> list[list[str]]:
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [[f"127.0.0.1:{server.getsockname()[1]}"] for server in sockets]


def run(model: Path, ranks: int) -> tuple[list[int], list[float], list[int]]:
    """The greedy tokens; and for each rank, the bytes of its weights and its peak resident size."""
    command = [sys.executable, "-m", "mlxq", "generate", "--model", str(model), "--json"]
    command += ["--prompt", PROMPT, "--max-tokens", "16"]
    with tempfile.TemporaryDirectory() as folder:
        hostfile, result, notes = (Path(folder, name) for name in ("ring", "result", "notes"))
        hostfile.write_text(json.dumps(free_addresses(ranks)) if ranks > 1 else "")
        with result.open("w") as stdout, notes.open("w") as stderr:
            environment = os.environ | {"MLX_HOSTFILE": str(hostfile)}
            processes = [
                subprocess.Popen(
                    command, env=environment | {"MLX_RANK": str(rank)}, stdout=stdout, stderr=stderr
                )
                for rank in range(ranks)
            ]
            endings = [os.wait4(process.pid, 0) for process in processes]
        if any(status for _, status, _ in endings):
            sys.exit(notes.read_text())
        unit = 1 if sys.platform == "darwin" else 1024
        sizes = re.findall(r"([\d,.]+) MB of weights", notes.read_text())
        weights = [float(size.replace(",", "")) * 1e6 for size in sizes]
        peaks = [usage.ru_maxrss * unit for _, _, usage in endings]
        return json.loads(result.read_text())["tokens"], weights, peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args()
    model = locate(arguments.model)
    stored = sum(tensor.nbytes for tensor in open_checkpoint(model).tensors.values())
    expected, _, (whole,) = run(model, 1)
    tokens, weights, peaks = run(model, arguments.ranks)
    print(
        f"One process: {stored / 1e6:,.0f} MB of weights in the files, peak {whole / 1e6:,.0f} MB"
    )
    for rank, (held, peak) in enumerate(zip(weights, peaks, strict=True)):
        print(
            f"Rank {rank}: {held / 1e6:,.0f} MB of weights ({held / stored:.1%}), "
            f"peak {peak / 1e6:,.0f} MB ({peak / whole:.1%})"
        )
    print(
        f"The {len(tokens)} greedy tokens are {'the same' if tokens == expected else 'DIFFERENT'}."
    )


if __name__ == "__main__":
    main()
