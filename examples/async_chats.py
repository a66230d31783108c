"""Run several conversations at once. They share one model, and are batched together.

python examples/async_chats.py MODEL
"""

import asyncio
import sys

import mlxq

model, tokenizer = mlxq.load(sys.argv[1])


async def capital_of(country: str) -> str:
    with mlxq.Chat(model, tokenizer, max_tokens=32) as chat:
        return f"{country}: {await chat.asend(f'What is the capital of {country}?')}"


async def main() -> None:
    for answer in await asyncio.gather(*map(capital_of, ["France", "Japan", "Peru"])):
        print(answer)


asyncio.run(main())
