"""From a config as transformers 4 or 5 wrote it to one that mlx-lm's classes read correctly.

Each class reads one spelling, and silently takes a default when it meets the other.
"""

from collections.abc import Callable, Collection
from typing import Any

from mlxq.checkpoint.folder import text_config

Config = dict[str, Any]

# Keys that mean the same. One that the class reads, and the config lacks, is taken from another.
_SYNONYMS = (
    ("num_experts", "num_local_experts", "n_routed_experts"),
    ("rope_theta", "rotary_emb_base"),
    ("partial_rotary_factor", "rotary_pct"),
)
# transformers' names for what mlx-lm has under another.
_MODEL_TYPES = {
    "lfm2_vl": "lfm2-vl",
    "ministral": "mistral",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "qwen3_5",
}
_LAYER_TYPES = {
    "granitemoehybrid": {"full_attention": "attention", "linear_attention": "mamba"},
}
# These classes ignore `layer_types`, and give every nth layer full attention. The key holds n.
_PERIODS = {
    "cohere2": "sliding_window_pattern",
    "gemma3_text": "sliding_window_pattern",
    **dict.fromkeys(
        ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
        "full_attention_interval",
    ),
}
# Our own key: for each layer, whether it has a window that the class does not apply.
SLIDING = "unapplied_windows"
# Which layers have a window when there is no `layer_types`.
_SLIDES: dict[str, Callable[[Config, int], Any]] = {
    **dict.fromkeys(
        ("ministral3", "mistral", "mixtral", "phi3", "phimoe", "starcoder2"), lambda c, layer: True
    ),
    **dict.fromkeys(
        ("qwen2", "qwen3"),
        lambda c, layer: c.get("use_sliding_window") and layer >= c.get("max_window_layers", 28),
    ),
    "gemma2": lambda c, layer: layer % 2 == 0,
    "qwen2_moe": lambda c, layer: (
        c.get("use_sliding_window") and layer % 2 == 0 and layer < c.get("max_window_layers", 28)
    ),
    "qwen3_moe": lambda c, layer: c.get("use_sliding_window"),
}
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_MAX_LAYERS = 10_000


def _head_dim(config: Config) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def _per_layer(key: str) -> Callable[[Config], Any]:
    return lambda c: next(
        (own.get(key) for own in (c.get("per_layer_config") or {}).values()), None
    )


def _kimi_attention(config: Config) -> Config:
    kinds = config["layer_types"]
    return {
        "num_heads": config["linear_num_heads"],
        "head_dim": config["linear_head_dim"],
        "short_conv_kernel_size": config["linear_conv_kernel_dim"],
        "kda_layers": [i + 1 for i, kind in enumerate(kinds) if kind == "linear_attention"],
    }


# Keys that transformers leaves out, and that the class needs or has another default for.
# A function works the value out from the rest of the config.
_DEFAULTS: dict[str, Config] = {
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "deepseek_v2": {"rope_scaling": {"factor": 1.0}},
    "exaone": {
        "num_layers": lambda c: c["num_hidden_layers"],
        "layer_norm_epsilon": lambda c: c["rms_norm_eps"],
    },
    "exaone4": {"head_dim": _head_dim, "rope_scaling": None},
    "exaone_moe": {
        "head_dim": _head_dim,
        "is_moe_layer": lambda c: [kind == "sparse" for kind in c["mlp_layer_types"]],
    },
    "falcon_h1": {"head_dim": _head_dim},
    "gemma3_text": {"sliding_window": 4096},
    "gemma4_text": {
        "global_head_dim": _per_layer("head_dim"),
        "num_global_key_value_heads": _per_layer("num_key_value_heads"),
    },
    "glm4_moe": {"head_dim": _head_dim, "rope_scaling": None},
    "glm_moe_dsa": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "gpt2": {"n_ctx": lambda c: c["n_positions"]},
    "gpt_bigcode": {"n_inner": lambda c: 4 * c["n_embd"]},
    "granitemoehybrid": {"time_step_limit": (0.0, float("inf"))},
    "kimi_linear": {
        "rope_theta": 10000.0,
        "linear_attn_config": _kimi_attention,
        "first_k_dense_replace": lambda c: c.get("mlp_layer_types", []).count("dense"),
    },
    "lfm2": {"block_dim": lambda c: c["hidden_size"]},
    "llama4_text": {"rope_scaling": None},
    "longcat_flash": {
        "attention_method": "MLA",
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "mamba2": {"intermediate_size": lambda c: int(c["expand"] * c["hidden_size"])},
    "minicpm3": {"rope_scaling": {}},
    "minimax_m2": {
        "shared_intermediate_size": 0,
        "rotary_dim": lambda c: int(c["head_dim"] * c.get("partial_rotary_factor", 1)),
    },
    "qwen3_moe": {"head_dim": _head_dim},
    "qwen3_vl_moe_text": {"head_dim": _head_dim, "norm_topk_prob": True},
    "solar_open": {"intermediate_size": 0, "first_k_dense_replace": 0, "partial_rotary_factor": 1},
}


class UnsupportedSettingError(Exception):
    """Its arguments are a key and the value that the class cannot follow."""


def for_mlx_lm(config: Config) -> Config:
    """`config` under the name of the class that runs it, inside a wrapper if that needs one."""
    model_type = config["model_type"]
    # mlx-lm's own llama4_text has no experts.
    if model_type == "gemma3n_text" or (model_type == "llama4_text" and config.get("moe_layers")):
        return config | {"model_type": model_type.removesuffix("_text"), "text_config": config}
    return config | {"model_type": _MODEL_TYPES.get(model_type, model_type)}


def normalised(config: Config, fields: Collection[str] | None) -> Config:
    """`fields` are the keys that the architecture reads; None if they are not known."""
    config = {key: _with_infinities(value) for key, value in config.items()}
    if isinstance(nested := config.get("text_config"), dict):
        implied = {"model_type": f"{config.get('model_type')}_text"}
        config["text_config"] = normalised(implied | nested, None)
        if "vocab_size" in nested:  # Gemma's wrappers overwrite it with their own
            config["vocab_size"] = nested["vocab_size"]
        return config
    model_type = str(config.get("model_type"))
    _spell_rope_both_ways(config)
    for synonyms in _SYNONYMS:
        given = [config[key] for key in synonyms if config.get(key) is not None]
        for key in synonyms:
            if given and key not in config and (fields is None or key in fields):
                config[key] = given[0]
    for key, default in _DEFAULTS.get(model_type, {}).items():
        if not callable(default):
            config[key] = default if config.get(key) is None else config[key]
        elif config.get(key) is None:
            _fill(config, key, default(config))
    _spell_layer_types(config, model_type)
    if model_type == "granitemoehybrid" and not config.get("num_local_experts"):
        config["intermediate_size"] = (
            config.get("shared_intermediate_size") or config["intermediate_size"]
        )
    return config


def with_tying(config: Config, tied: bool) -> Config:
    config = config | {"tie_word_embeddings": tied}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = with_tying(config["text_config"], tied)
    return config


def rope_type(config: Config) -> str:
    scaling = config.get("rope_scaling")
    kind = isinstance(scaling, dict) and (scaling.get("rope_type") or scaling.get("type"))
    return {"su": "longrope", "mrope": "default"}.get(str(kind), str(kind or "default"))


def context_length(config: Config) -> int | None:
    """The most tokens that the model was made for, if the config says."""
    config = text_config(config)
    length = next((config[key] for key in _CONTEXT_KEYS if type(config.get(key)) is int), 0)
    scaling = config.get("rope_scaling")
    if isinstance(scaling, dict) and isinstance(factor := scaling.get("factor"), int | float):
        original = scaling.get("original_max_position_embeddings") or length
        length = max(length, int(original * factor))
    return length if length > 0 else None


def _with_infinities(value: Any) -> Any:
    """JSON has no infinity, so transformers 5 writes {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_with_infinities(item) for item in value]
    return float(value["__float__"]) if isinstance(value, dict) and "__float__" in value else value


def _spell_rope_both_ways(config: Config) -> None:
    parameters = config.get("rope_parameters")
    if isinstance(parameters, dict):
        if isinstance(sliding := parameters.get("sliding_attention"), dict):
            _fill(config, "rope_local_base_freq", sliding.get("rope_theta"))
        if isinstance(full := parameters.get("full_attention"), dict):
            parameters = full
        # Where a config has both spellings, transformers reads this one.
        for key in ("rope_theta", "partial_rotary_factor"):
            if parameters.get(key) is not None and not isinstance(config.get(key), list):
                config[key] = parameters[key]
        if rope_type({"rope_scaling": parameters}) != "default":
            scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
            _fill(config, "rope_scaling", scaling)
    if (kind := rope_type(config)) != "default":
        scaling = {key: value for key, value in config["rope_scaling"].items() if value is not None}
        config["rope_scaling"] = scaling = scaling | {"type": kind, "rope_type": kind}
        if kind in ("yarn", "longrope"):
            key = "original_max_position_embeddings"
            _fill(scaling, key, config.get(key) or config.get("max_position_embeddings"))
            _fill(config, key, scaling.get(key))
    # Qwen3.5's and Ministral 3's classes read only the newer spelling.
    if parameters is None and config.get("rope_theta") and _reads_only_parameters(config):
        kept = {
            key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config
        }
        config["rope_parameters"] = {"rope_type": kind} | (config.get("rope_scaling") or {}) | kept


def _reads_only_parameters(config: Config) -> bool:
    return str(config.get("model_type")).startswith(("qwen3_5", "ministral3", "glm_moe_dsa"))


def _spell_layer_types(config: Config, model_type: str) -> None:
    kinds = config.get("layer_types")
    if model_type in _SLIDES and config.get("sliding_window"):
        if not kinds:
            layers = range(min(config["num_hidden_layers"], _MAX_LAYERS))
            config[SLIDING] = [bool(_SLIDES[model_type](config, layer)) for layer in layers]
        # Mistral's classes apply windows themselves, but only beside a layer that has none.
        elif model_type not in ("mistral", "ministral3") or "full_attention" not in kinds:
            config[SLIDING] = [kind == "sliding_attention" for kind in config.pop("layer_types")]
    if not isinstance(kinds, list):
        return
    if renamed := _LAYER_TYPES.get(model_type):
        config["layer_types"] = [renamed.get(kind, kind) for kind in kinds]
    if model_type == "exaone4" and config.get("sliding_window"):
        letters = ("G" if kind == "full_attention" else "L" for kind in kinds)
        config["sliding_window_pattern"] = "".join(letters)
    if model_type in _PERIODS:
        full = [index + 1 for index, kind in enumerate(kinds) if kind == "full_attention"]
        if not full or full != list(range(full[0], len(kinds) + 1, full[0])):
            raise UnsupportedSettingError("layer_types", kinds)
        config[_PERIODS[model_type]] = full[0]


def _fill(config: Config, key: str, value: Any) -> None:
    if config.get(key) is None and value is not None:
        config[key] = value
