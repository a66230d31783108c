"""Tiny float models under transformers' tensor names, with mlx-lm's own loader as the oracle."""

import json
import shutil

import mlx_lm
import numpy as np

import mlxq
from support.folders import BF16, logits, model_of, relative_error, write_tensors

IDS = [5, 17, 300, 42, 99, 3, 250, 8, 77, 131, 64, 12]
H, INNER, VOCABULARY, EXPERTS = 128, 256, 384, 4
_COMMON = {
    "hidden_size": H,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 256,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_ATTENTION = {"q_proj": (H, H), "k_proj": (64, H), "v_proj": (64, H), "o_proj": (H, H)}


def _under(prefix, shapes, suffix=".weight"):
    return {f"{prefix}.{name}{suffix}": shape for name, shape in shapes.items()}


def _mlp(prefix, names=("gate_proj", "up_proj", "down_proj")):
    return _under(prefix, dict(zip(names, ((INNER, H), (INNER, H), (H, INNER)), strict=True)))


def _experts(prefix, *names):
    shapes = {}
    for expert in range(EXPERTS):
        shapes |= _mlp(f"{prefix}.experts.{expert}", *names)
    return shapes | {f"{prefix}.gate.weight": (EXPERTS, H)}


def _decoder(config, layer, head=True, norms=("input_layernorm", "post_attention_layernorm")):
    shapes = _under("model.layers.0", layer | {f"{norm}.weight": (H,) for norm in norms}, "")
    shapes |= {"model.embed_tokens.weight": (VOCABULARY, H), "model.norm.weight": (H,)}
    return _COMMON | config, shapes | ({"lm_head.weight": (VOCABULARY, H)} if head else {})


_SELF_ATTENTION = _under("self_attn", _ATTENTION)
_GPT2_LAYER = {"attn.c_attn": 3 * H, "attn.c_proj": H, "mlp.c_fc": 4 * H, "mlp.c_proj": H}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 32, "mamba_n_groups": 1}
ARCHITECTURES = {
    "llama": _decoder({"model_type": "llama"}, _SELF_ATTENTION | _mlp("mlp")),
    "llama-tied": _decoder(
        {"model_type": "llama", "tie_word_embeddings": True}, _SELF_ATTENTION | _mlp("mlp"), False
    ),
    "qwen2": _decoder(
        {"model_type": "qwen2"},
        _SELF_ATTENTION
        | _mlp("mlp")
        | _under("self_attn", {"q_proj": (H,), "k_proj": (64,), "v_proj": (64,)}, ".bias"),
    ),
    "cohere": _decoder(  # mlx-lm's class only knows a tied head
        {"model_type": "cohere", "logit_scale": 1.0, "tie_word_embeddings": True},
        _SELF_ATTENTION | _mlp("mlp"),
        head=False,
        norms=("input_layernorm",),
    ),
    "phi3": _decoder(
        {"model_type": "phi3"},
        _under("self_attn", {"qkv_proj": (2 * H, H), "o_proj": (H, H)})
        | _under("mlp", {"gate_up_proj": (2 * INNER, H), "down_proj": (H, INNER)}),
    ),
    "mixtral": _decoder(
        {"model_type": "mixtral", "num_local_experts": EXPERTS, "num_experts_per_tok": 2},
        _SELF_ATTENTION | _experts("block_sparse_moe", ("w1", "w3", "w2")),
    ),
    "granite-moe-mamba": _decoder(
        {
            "model_type": "granitemoehybrid",
            "layer_types": ["mamba"],
            "num_local_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": INNER,
            "attention_bias": False,
            "mamba_d_conv": 4,
            "mamba_conv_bias": True,
            "mamba_proj_bias": False,
            **_MAMBA,
            **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1),
            "attention_multiplier": 0.2,
        },
        _under("mamba", {"in_proj": (580, H), "out_proj": (H, 256), "norm": (256,)})
        | _under("mamba", {"A_log": (4,), "D": (4,), "dt_bias": (4,), "conv1d.bias": (320,)}, "")
        | {"mamba.conv1d.weight": (320, 1, 4)}
        | _under("shared_mlp", {"input_linear": (2 * INNER, H), "output_linear": (H, INNER)})
        | _under(
            "block_sparse_moe",
            {
                "input_linear": (EXPERTS, 2 * INNER, H),
                "output_linear": (EXPERTS, H, INNER),
                "router.layer": (EXPERTS, H),
            },
        ),
    ),
    "deepseek_v3": _decoder(
        {
            "model_type": "deepseek_v3",
            "num_key_value_heads": 4,
            "moe_intermediate_size": INNER,
            "n_routed_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "kv_lora_rank": 128,
            "q_lora_rank": None,
            **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 32),
        },
        _under(
            "self_attn",
            {
                "q_proj": (256, H),
                "kv_a_proj_with_mqa": (160, H),
                "kv_a_layernorm": (128,),
                "kv_b_proj": (256, 128),
                "o_proj": (H, H),
            },
        )
        | _experts("mlp")
        | {"mlp.gate.e_score_correction_bias": (EXPERTS,)},
    ),
    "gpt2": (
        {"model_type": "gpt2", "n_embd": H, "n_head": 4, "n_layer": 1, "layer_norm_epsilon": 1e-5}
        | {"n_ctx": 64, "n_positions": 64, "vocab_size": VOCABULARY},
        {"wte.weight": (VOCABULARY, H), "wpe.weight": (64, H)}
        | {
            f"{norm}.{p}": (H,)
            for norm in ("ln_f", "h.0.ln_1", "h.0.ln_2")
            for p in ("weight", "bias")
        }
        | {f"h.0.{name}.bias": (rows,) for name, rows in _GPT2_LAYER.items()}
        | {
            f"h.0.{name}.weight": (4 * H if name == "mlp.c_proj" else H, rows)
            for name, rows in _GPT2_LAYER.items()
        },
    ),
}


def float_model(name):
    """The config, and float32 weights that bfloat16 holds exactly."""
    config, shapes = ARCHITECTURES[name]
    rng = np.random.default_rng(0)
    weights = {}
    for key, shape in shapes.items():
        values = rng.normal(size=shape) * (0.08 if len(shape) > 1 else 0.2)
        is_gain = len(shape) == 1 and key.endswith("weight")
        weights[key] = (values + is_gain).astype(BF16).astype(np.float32)
    return dict(config), weights


def write_model(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(model_of("jq4-granite") / name, folder / name)
    write_tensors(folder / "model.safetensors", tensors)
    return folder


def oracle_logits(folder, config, weights):
    """mlx-lm's logits for float32 `weights`."""
    model, _ = mlx_lm.load(str(write_model(folder, config, weights)))
    return logits(model, IDS)


def assert_runs_like(folder, config, weights, backend="cpu"):
    """The quantized model in `folder` is the float model with these decoded weights."""
    expected = oracle_logits(folder.with_name("oracle"), config, weights)
    model, _ = mlxq.load(folder, "float32", backend)
    assert relative_error(logits(model, IDS), expected) < 1e-4
    return model
