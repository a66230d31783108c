"""What producers did to the names of particular architectures' tensors, undone before sanitize."""

import re
from collections.abc import Callable

# Keeps sanitize from transposing stacks that are the right way round by then.
_STACKS = (r"\.experts\.(gate_up|down)_proj$", r"\g<0>.weight")
# model_type -> (pattern, replacement), applied in order to every name.
RENAMES: dict[str, tuple[tuple[str, str], ...]] = {
    # sanitize would drop the router's bias under its own name.
    "ernie4_5_moe": (
        (r"\.mlp\.(gate\.)?moe_statics\.e_score_correction_bias$", ".mlp.choice_bias"),
    ),
    "gemma3n_text": ((r"^model\.", "model.language_model."),),
    "gpt2": ((r"^transformer\.", ""),),
    "lfm2_vl": ((r"^model\.language_model\.", "language_model.model."),),
    "llama4": (_STACKS,),
    "llama4_text": (
        _STACKS,
        (r"^(?=model\.|lm_head\.)", "language_model."),
    ),
    "olmo_hybrid": (
        # ExLlamaV3 joins the three convolutions, and saves them under a name that it never set.
        (r"\.linear_attn\.None\.weight$", ".linear_attn.conv1d.weight"),
        (r"\.attention_layer_norm\.", ".input_layernorm."),
        (r"\.feedforward_layer_norm\.", ".post_attention_layernorm."),
    ),
    "qwen3_vl_moe": (_STACKS,),
}
# Their float models may store stacks of experts as [experts, inputs, outputs].
TRANSPOSED_STACKS = ("gpt_oss", "llama4", "llama4_text", "qwen3_vl_moe")


def renamer(model_type: str) -> Callable[[str], str]:
    rules = [(re.compile(pattern), new) for pattern, new in RENAMES.get(model_type, ())]

    def rename(name: str) -> str:
        for pattern, replacement in rules:
            name = pattern.sub(replacement, name)
        return name

    return rename
