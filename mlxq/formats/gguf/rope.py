"""RoPE's scaling, which a GGUF file gives partly as keys and partly as tensors of factors."""

import math

import numpy as np

from mlxq.checkpoint.tensors import FLOATS
from mlxq.formats.gguf.settings import Config, Settings

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def rotated_size(settings: Settings, config: Config) -> int:
    return settings.count("rope.dimension_count", config["head_dim"])


def rope_scaling(settings: Settings, config: Config) -> Config | None:
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear", 0.0)) or 1.0
    gain = settings.get("rope.scaling.attn_factor", 1.0)
    length = config["max_position_embeddings"]
    original = settings.get("rope.scaling.original_context_length", 0) or length
    if not 0 < factor < math.inf:
        raise settings.unsupported("rope.scaling.factor")
    is_scaled = kind != "none" and factor != 1
    each, long, short = (_factors(settings, config, name) for name in ROPE_TENSORS)
    if long and short and not is_scaled and not each:
        return {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": short,
            "original_max_position_embeddings": original,
            "attention_factor": gain,
        }
    if kind not in ("none", "linear", "yarn") or long or short or (each and is_scaled):
        raise settings.unsupported("rope.scaling.type")
    if kind == "yarn" and is_scaled:
        return _yarn(settings, factor, gain) | {"original_max_position_embeddings": original}
    if gain != 1:
        raise settings.unsupported("rope.scaling.attn_factor")
    if each:  # Llama 3's formula, already worked out
        return {"rope_type": "llama3", "factor": 1.0, "period_factors": each}
    return {"rope_type": "linear", "factor": factor} if is_scaled else None


def _yarn(settings: Settings, factor: float, gain: float) -> Config:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if settings.get("rope.scaling.yarn_ext_factor", 1.0) != 1:
        raise settings.unsupported("rope.scaling.yarn_ext_factor")
    usual = growth(1) / growth(max(settings.get("rope.scaling.yarn_log_multiplier", 0.0), 0))
    # The converter writes transformers' attention_factor here, but also an attn_factor below 1
    # that some configs have, and that neither transformers nor llama.cpp applies.
    stated = settings.get("rope.scaling.yarn_attn_factor", 0.0)
    scaling = {
        "rope_type": "yarn",
        "factor": factor,
        "attention_factor": gain * (stated if stated >= 1 else usual),
        "beta_fast": settings.get("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": settings.get("rope.scaling.yarn_beta_slow", 1.0),
    }
    if settings.raw("rope.scaling.yarn_truncate") is not None:
        scaling["truncate"] = settings.get("rope.scaling.yarn_truncate", True)
    return scaling


def _factors(settings: Settings, config: Config, name: str) -> list[float] | None:
    if (tensor := settings.header.tensors.get(name)) is None:
        return None
    pairs = rotated_size(settings, config) // 2
    if tensor.dtype not in FLOATS or tensor.shape != (pairs,):
        raise tensor.damaged(f"should be {pairs} floats, one for each pair that RoPE turns")
    factors = tensor.read().astype(np.float64)
    if not (factors > 0).all():
        raise tensor.damaged("has factors that are not positive")
    return [float(factor) for factor in factors]
