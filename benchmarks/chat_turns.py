"""Time to the first token of a second turn, as a share of that of a long first turn.

    python benchmarks/chat_turns.py --model MODEL

The goal is under a fifth. Each repeat is a new chat, and so a new cache.
"""

import statistics
import time
from typing import Any

import click

import mlxq

GOAL = 1 / 5


def first_token(chat: mlxq.Chat, text: str) -> tuple[float, mlxq.ChatChunk]:
    started = time.perf_counter()
    chunks = chat.stream(text)
    first = next(chunks)
    seconds = time.perf_counter() - started
    list(chunks)
    return seconds, first


@click.command(help=__doc__)
@click.option("--model", required=True)
@click.option("--dtype", type=click.Choice(["float16", "bfloat16", "float32"]))
@click.option("--tokens", type=click.IntRange(min=1), default=1000, show_default=True)
@click.option("--repeats", type=click.IntRange(min=1), default=3, show_default=True)
def main(model: str, dtype: Any, tokens: int, repeats: int) -> None:
    loaded, tokenizer = mlxq.load(model, dtype)
    log = " ".join(
        f"On day {day} the keeper counted {day * 7 % 23} ships." for day in range(tokens // 8 + 1)
    )
    text = tokenizer.decode(tokenizer.encode(log, add_special_tokens=False)[:tokens])
    with mlxq.Chat(loaded, tokenizer, max_tokens=2) as chat:
        chat.send(text[:200])  # kernels are compiled on first use

    shares = []
    for _ in range(repeats):
        with mlxq.Chat(loaded, tokenizer, max_tokens=16) as chat:
            first, long = first_token(chat, f"{text}\n\nWhat is this about?")
            second, short = first_token(chat, "How many ships came on day 3?")
        shares.append(second / first)
        print(
            f"first turn: {long.prompt_tokens} tokens, {first:.3f} s; "
            f"second: {short.prompt_tokens - short.cached_tokens} new tokens, {second:.3f} s"
        )
    share = statistics.median(shares)
    print(f"second / first: {share:.3f} (median of {repeats}; the goal is under {GOAL})")
    raise SystemExit(share >= GOAL)


if __name__ == "__main__":
    main()
