"""Load a model, with progress, and stream one reply.

python examples/generate.py MODEL
"""

import sys

import mlxq


def show(stage: str, done: int, total: int) -> None:
    print(f"\r{stage} {done / total:4.0%}", end="", file=sys.stderr)


model, tokenizer = mlxq.load(sys.argv[1], progress=show)
print(file=sys.stderr)

messages = [{"role": "user", "content": "Why is the sky blue?"}]
for chunk in mlxq.stream_generate(model, tokenizer, messages, max_tokens=64):
    print(chunk.text, end="", flush=True)
print()
