"""From PaddleNLP's config.json to the one that transformers would have written."""

from typing import Any

from mlxq.checkpoint.folder import Checkpoint
from mlxq.errors import CheckpointError, UnsupportedError

ARCHITECTURES = ("llama", "qwen2", "mistral", "mixtral", "qwen2_moe")


def refusal(place: object, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{place} describes {what}, which mlxq does not read. Of PaddleNLP's formats it reads "
        "post-training FP8 (e4m3), int8 and int4, saved from one process, for these "
        f"architectures: {', '.join(ARCHITECTURES)}."
    )


def standard_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config, path = dict(checkpoint.config), checkpoint.config_path
    if algorithm := checkpoint.quantization_config.get("weight_quantize_algo"):
        raise refusal(path, f"weights packed for a GPU (weight_quantize_algo {algorithm!r})")
    if config.get("model_type") not in ARCHITECTURES:
        raise refusal(path, f"the architecture {config.get('model_type')!r}")
    for key in ("alibi", "use_long_sequence_strategies"):
        if config.get(key):
            raise refusal(path, f"a model with {key}")

    scaling, kind = config.get("rope_scaling"), config.get("rope_scaling_type")
    if kind is None or (isinstance(scaling, dict) and scaling.get("rope_type") == "llama3"):
        return config
    if kind not in ("linear", "ntk", "dynamic_ntk"):
        raise refusal(path, f"the rope_scaling_type {kind!r}")
    try:
        factor = float(config.get("rope_scaling_factor", 1))
        if kind == "ntk":
            head = config["hidden_size"] // config["num_attention_heads"]
            config["rope_theta"] = config.get("rope_theta", 10000) * factor ** (head / (head - 2))
            config["max_position_embeddings"] = int(config["max_position_embeddings"] * factor)
        else:
            config["rope_scaling"] = {"type": kind.removesuffix("_ntk"), "factor": factor}
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} lacks valid sizes, or a valid factor, for its {kind} RoPE scaling. "
            "Compare it with the original model's config.json."
        ) from error
    return config
