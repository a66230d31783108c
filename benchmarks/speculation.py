"""The gain from speculative decoding, as a ratio to the plain rate in the same run.

    python benchmarks/speculation.py --model MODEL [--draft-model SMALLER_MODEL]

One prompt asks for a copy with a small edit. The other leaves little to copy, which shows the cost
of guessing in vain. The methods take turns, so that a change in the machine's load meets them all.
"""

import statistics
from typing import Any

import click

import mlxq

CODE = '''\
def summarize(orders):
    """Return the number of orders, their total and the largest one."""
    count = 0
    total = 0.0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            price -= price * order["discount"]
        count += 1
        total += price
        if largest is None or price > largest:
            largest = price
    return {"count": count, "total": round(total, 2), "largest": largest}
'''
PROMPTS = {
    "copy and edit": f"```python\n{CODE}```\n\nRepeat this function exactly, but rename the "
    "variable `price` to `cost`. Reply with only the code.",
    "free writing": "Write a short story about a lighthouse keeper.",
}


@click.command(help=__doc__)
@click.option("--model", required=True)
@click.option("--draft-model")
@click.option("--num-draft-tokens", type=click.IntRange(min=1))
@click.option("--dtype", type=click.Choice(["float16", "bfloat16", "float32"]))
@click.option("--max-tokens", type=click.IntRange(min=2), default=160, show_default=True)
@click.option("--repeats", type=click.IntRange(min=1), default=3, show_default=True)
def main(
    model: str,
    draft_model: str | None,
    num_draft_tokens: int | None,
    dtype: Any,
    max_tokens: int,
    repeats: int,
) -> None:
    target, tokenizer = mlxq.load(model, dtype)
    methods: dict[str, dict[str, Any]] = {"plain": {}, "prompt lookup": {"prompt_lookup": True}}
    if draft_model:
        methods["draft model"] = {"draft_model": mlxq.load(draft_model, dtype)[0]}

    def reply(text: str, method: str, count: int) -> list[mlxq.Chunk]:
        prompt = [{"role": "user", "content": text}] if tokenizer.has_chat_template else text
        options: dict[str, Any] = methods[method] | {"num_draft_tokens": num_draft_tokens}
        return list(mlxq.stream_generate(target, tokenizer, prompt, count, **options))

    for method in methods:  # kernels are compiled on first use
        reply("Go on: " + "one two three " * 4, method, 16)

    print("| Prompt | Method | Tokens | Tokens/s | Ratio (range) | Accepted | Same reply |")
    print("|---|---|---|---|---|---|---|")
    for name, text in PROMPTS.items():
        runs = [{way: reply(text, way, max_tokens) for way in methods} for _ in range(repeats)]
        plain = [run["plain"][-1].generation_tps for run in runs]
        if not all(plain):
            raise click.ClickException(f"The reply to '{name}' is too short to time.")
        for method, chunks in runs[0].items():
            rates = [run[method][-1].generation_tps for run in runs]
            ratios = [rate / base for rate, base in zip(rates, plain, strict=True)]
            same = [c.token for c in chunks] == [c.token for c in runs[0]["plain"]]
            print(
                f"| {name} | {method} | {len(chunks)} | {statistics.median(rates):.1f} "
                f"| {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) "
                f"| {chunks[-1].accepted_draft_tokens} of {chunks[-1].draft_tokens} "
                f"| {'yes' if same else 'no'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
