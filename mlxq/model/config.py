"""From a config as transformers 4 or 5 wrote it to one that mlx-lm's classes read correctly.

Each class reads one spelling, and silently takes a default when it meets the other.
"""

from collections.abc import Collection
from typing import Any

from mlxq.checkpoint.folder import text_config

Config = dict[str, Any]

# Keys that mean the same. One that the class reads, and the config lacks, is taken from another.
_SYNONYMS = (
    ("num_experts", "num_local_experts", "n_routed_experts"),
    ("rope_theta", "rotary_emb_base"),
    ("partial_rotary_factor", "rotary_pct"),
)
_LAYER_TYPES = {
    "granitemoehybrid": {"full_attention": "attention", "linear_attention": "mamba"},
}
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def normalised(config: Config, fields: Collection[str] | None) -> Config:
    """`fields` are the keys that the architecture reads; None if they are not known."""
    config = dict(config)
    if isinstance(nested := config.get("text_config"), dict):
        config["text_config"] = normalised(nested, None)
    _spell_rope_both_ways(config, fields)
    for synonyms in _SYNONYMS:
        given = [config[key] for key in synonyms if config.get(key) is not None]
        for key in synonyms:
            if given and key not in config and (fields is None or key in fields):
                config[key] = given[0]
    renamed = _LAYER_TYPES.get(str(config.get("model_type")))
    if renamed and isinstance(config.get("layer_types"), list):
        config["layer_types"] = [renamed.get(kind, kind) for kind in config["layer_types"]]
    return config


def untied(config: Config) -> Config:
    config = config | {"tie_word_embeddings": False}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = untied(config["text_config"])
    return config


def context_length(config: Config) -> int | None:
    """The most tokens that the model was made for, if the config says."""
    config = text_config(config)
    length = next((config[key] for key in _CONTEXT_KEYS if type(config.get(key)) is int), 0)
    scaling = config.get("rope_scaling")
    if isinstance(scaling, dict) and isinstance(factor := scaling.get("factor"), int | float):
        original = scaling.get("original_max_position_embeddings") or length
        length = max(length, int(original * factor))
    return length if length > 0 else None


def _spell_rope_both_ways(config: Config, fields: Collection[str] | None) -> None:
    parameters = config.get("rope_parameters")
    if not isinstance(parameters, dict):
        return
    if isinstance(sliding := parameters.get("sliding_attention"), dict):
        _fill(config, "rope_local_base_freq", sliding.get("rope_theta"))
    if isinstance(full := parameters.get("full_attention"), dict):
        parameters = full
    _fill(config, "rope_theta", parameters.get("rope_theta"))
    _fill(config, "partial_rotary_factor", parameters.get("partial_rotary_factor"))
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    if kind != "default":
        scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
        _fill(config, "rope_scaling", scaling | {"type": kind, "rope_type": kind})
        original = parameters.get("original_max_position_embeddings")
        _fill(config, "original_max_position_embeddings", original)


def _fill(config: Config, key: str, value: Any) -> None:
    if config.get(key) is None and value is not None:
        config[key] = value
