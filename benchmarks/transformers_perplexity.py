"""A float model's perplexity by transformers alone, to set beside `mlxq eval`'s.

    pip install torch transformers
    python benchmarks/transformers_perplexity.py MODEL TEXT CONTEXT MAX_TOKENS

It is for tokenizers that add no start token, such as SmolLM2's.
"""

import math
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(name: str, text: Path, context: int, most: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name).encode(text.read_text("utf-8"))[:most]
    surprise, count = 0.0, 0
    with torch.no_grad():
        for window in torch.tensor([ids]).split(context, dim=1):
            if predicted := window.shape[1] - 1:
                surprise += model(window, labels=window).loss.item() * predicted
                count += predicted
    print(f"{count} tokens predicted, perplexity {math.exp(surprise / count):.5f}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
