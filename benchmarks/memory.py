"""Peak memory of a fresh process, against 1.15 times the weights plus 400 MB.

python benchmarks/memory.py jq4 paddle step step-reference
python benchmarks/memory.py olmo --manifest FOLDER/quantization_config.json
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from mlxq.checkpoint.folder import open_checkpoint
from mlxq.formats.registry import read_contents
from models import LARGE, RandomModel, random_model, written_as
from workers import measure

STEP_WINDOW = 512


def step_3_5() -> Path:
    """Step-3.5-Flash at its real sizes and bits, cut to one dense layer and one of experts."""
    hidden, vocabulary, experts, width = 4096, 128896, 288, 1280
    config = {
        "model_type": "step3p5",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "vocab_size": vocabulary,
        "intermediate_size": 11264,
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
        "sliding_window": STEP_WINDOW,
        "num_attention_heads": 64,
        "num_attention_groups": 8,
        "head_dim": 128,
        "attention_other_setting": {"num_attention_heads": 96, "num_attention_groups": 8},
        "use_head_wise_attn_gate": True,
        "rope_theta": [5000000.0, 10000.0],
        "partial_rotary_factors": [0.5, 1.0],
        "moe_layers_enum": "1",
        "moe_num_experts": experts,
        "moe_top_k": 8,
        "moe_intermediate_size": width,
        "share_expert_dim": width,
        "moe_router_scaling_factor": 3.0,
        "norm_expert_weight": True,
        "quantization_config": {"quant_method": "auto-round", "bits": 4, "group_size": 128},
    }

    def fill(model: RandomModel) -> None:
        def mlp(prefix: str, inner: int, bits: int) -> None:
            model.gptq(f"{prefix}.gate_proj", inner, hidden, bits)
            model.gptq(f"{prefix}.up_proj", inner, hidden, bits)
            model.gptq(f"{prefix}.down_proj", hidden, inner, bits)

        model.floats("model.embed_tokens.weight", vocabulary, hidden, size=1)
        model.floats("lm_head.weight", vocabulary, hidden)
        model.floats("model.norm.weight", hidden)
        for layer, heads in (("model.layers.0", 64), ("model.layers.1", 96)):
            for norm in ("input_layernorm", "post_attention_layernorm"):
                model.floats(f"{layer}.{norm}.weight", hidden)
            for name, rows in (("q", heads * 128), ("k", 1024), ("v", 1024)):
                model.gptq(f"{layer}.self_attn.{name}_proj", rows, hidden, 8)
            model.gptq(f"{layer}.self_attn.o_proj", hidden, heads * 128, 8)
            model.floats(f"{layer}.self_attn.g_proj.weight", heads, hidden)
            for norm in ("q_norm", "k_norm"):
                model.floats(f"{layer}.self_attn.{norm}.weight", 128)
        mlp("model.layers.0.mlp", 11264, 8)
        mlp("model.layers.1.share_expert", width, 4)
        model.floats("model.layers.1.moe.gate.weight", experts, hidden)
        model.floats("model.layers.1.moe.router_bias", experts)
        for expert in range(experts):
            mlp(f"model.layers.1.moe.experts.{expert}", width, 4)

    return random_model("Step-3.5-one-expert-layer", config, fill)


def olmo_hybrid(manifest: Path) -> Path:
    """Olmo-Hybrid-7B with the shapes and rates of a published EXL3 manifest."""
    layers = json.loads(manifest.read_text())["tensor_storage"]
    shapes = {
        name: tensor["shape"]
        for layer in layers.values()
        for name, tensor in layer["stored_tensors"].items()
    }
    vocabulary, hidden = shapes["model.embed_tokens.weight"]
    count = 1 + max(int(name.split(".")[2]) for name in shapes if ".layers." in name)
    linear = [f"model.layers.{i}.linear_attn.o_proj.trellis" in shapes for i in range(count)]
    config = {
        "model_type": "olmo_hybrid",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "vocab_size": vocabulary,
        "intermediate_size": 11008,
        "num_hidden_layers": count,
        "layer_types": ["linear_attention" if kind else "full_attention" for kind in linear],
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 30),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 30),
        "linear_key_head_dim": 96,
        "linear_value_head_dim": 192,
        "linear_conv_kernel_dim": 4,
        "linear_allow_neg_eigval": True,
        **dict.fromkeys(("attention_bias", "tie_word_embeddings"), False),
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 65536,
        "rope_parameters": {"rope_theta": None},
        "quantization_config": {"quant_method": "exl3"},
    }

    def fill(model: RandomModel) -> None:
        for name, shape in shapes.items():
            if name.endswith(".trellis"):
                model.trellis(name[:-8], shape[1] * 16, shape[0] * 16, shape[2], "mcg")
            elif name.endswith(".weight"):
                model.floats(name, *shape, mean="norm" in name)
        for index in filter(linear.__getitem__, range(count)):  # the manifest leaves these out
            model.floats(f"model.layers.{index}.linear_attn.None.weight", 11520, 1, 4, size=0.5)
            model.floats(f"model.layers.{index}.linear_attn.A_log", 30)
            model.floats(f"model.layers.{index}.linear_attn.dt_bias", 30)

    return random_model("Olmo-Hybrid-7B-exl3-shapes", config, fill)


def weight_bytes(folder: Path) -> int:
    """The files' size; for PaddleNLP's, whose codes are stored wide, the size once packed."""
    checkpoint = open_checkpoint(folder)
    name, contents = read_contents(checkpoint)
    if name != "paddle":
        return sum(path.stat().st_size for path in {t.path for t in checkpoint.tensors.values()})
    tied = checkpoint.config["tie_word_embeddings"]
    plain = [t for key, t in contents.plain.items() if not (tied and key == "lm_head.weight")]
    return sum(t.nbytes for t in plain) + sum(s.nbytes for s in contents.packed.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="+", choices=["jq4", "paddle", "step", "step-reference", "olmo"]
    )
    parser.add_argument("--manifest", type=Path, help="for olmo: its EXL3 quantization_config.json")
    arguments = parser.parse_args()
    if "olmo" in arguments.cases and not arguments.manifest:
        parser.error("olmo needs --manifest")
    past_the_window = (STEP_WINDOW - 2, 6)
    cases: dict[str, tuple[Callable[[], Path], tuple[int, int], str]] = {
        "jq4": (lambda: written_as(LARGE, "jq4"), (36, 16), "auto"),
        "paddle": (lambda: written_as(LARGE, "paddle-fp8"), (36, 16), "auto"),
        "step": (step_3_5, past_the_window, "auto"),
        "step-reference": (step_3_5, past_the_window, "reference"),
        "olmo": (lambda: olmo_hybrid(arguments.manifest), (64, 16), "auto"),
    }
    print("| Case | Weights, GB | Bound | First token | Peak | Load, s | Prefill | Decode |")
    print("|---|---|---|---|---|---|---|---|")
    for name in arguments.cases:
        make, tokens, backend = cases[name]
        size = weight_bytes(folder := make())
        figures = measure("mlxq", folder, *tokens, backend)
        sizes = (size, 1.15 * size + 400e6, figures["first_token_peak"], figures["peak"])
        cells = [f"{value / 1e9:.2f}" for value in sizes]
        cells += [f"{figures[key]:.3g}" for key in ("load", "prefill", "decode")]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
