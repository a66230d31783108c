"""What producers did to the names of particular architectures' tensors, undone before sanitize."""

import re
from collections.abc import Callable

# model_type -> (pattern, replacement), applied in order to every name.
RENAMES: dict[str, tuple[tuple[str, str], ...]] = {
    "gpt2": ((r"^transformer\.", ""),),
    # ExLlamaV3 joins the three convolutions, and saves them under a name that it never set.
    "olmo_hybrid": ((r"\.linear_attn\.None\.weight$", ".linear_attn.conv1d.weight"),),
}


def renamer(model_type: str) -> Callable[[str], str]:
    rules = [(re.compile(pattern), new) for pattern, new in RENAMES.get(model_type, ())]

    def rename(name: str) -> str:
        for pattern, replacement in rules:
            name = pattern.sub(replacement, name)
        return name

    return rename
