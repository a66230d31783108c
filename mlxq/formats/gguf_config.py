"""The config that transformers would have, from a GGUF header's metadata.

Where a header is silent, the value is the one that llama.cpp assumes (src/models/ there).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mlxq.checkpoint.gguf.header import Header
from mlxq.checkpoint.tensors import FLOATS
from mlxq.errors import UnsupportedError

Config = dict[str, Any]
_Value = TypeVar("_Value", bool, int, float, str)

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_MAX_LAYERS = 1000


class Settings:
    """The keys of a header that lie under its architecture's name."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.architecture = header.require("general.architecture", str)

    def get(self, key: str, default: _Value) -> _Value:
        value = self.header.get(f"{self.architecture}.{key}", type(default))
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        name = f"{self.architecture}.{key}"
        if isinstance(values := self.header.metadata.get(name), list):  # one for each layer
            if len(set(values)) != 1 or type(values[0]) is not int:
                raise self.unsupported(key)
            value: int = values[0]
        else:
            value = self.header.require(name, int) if default is None else self.get(key, default)
        if value <= 0:
            raise self.header.damaged(f"has the unusable value {value} for {name}")
        return value

    def has(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.header.metadata

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.header.tensors)

    def unsupported(self, key: str) -> UnsupportedError:
        name = f"{self.architecture}.{key}"
        return UnsupportedError(
            f"{self.header.path} sets {name} to {self.header.metadata.get(name)!r:.100}, which "
            "mlxq cannot follow in this model. Run it with llama.cpp, or use a safetensors copy."
        )


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # The keys that it adds to those of all architectures, or changes.
    extras: Callable[[Settings, Config], Config] = lambda settings, config: {}
    # The converter reorders the rows of q and k, as llama.cpp rotates neighbouring dimensions.
    interleaves: bool = False
    # The converter adds the 1 that the float model adds when it runs.
    norms_include_one: bool = False
    # Modules of a layer that it names otherwise than most.
    modules: tuple[str, ...] = ()


def _experts(settings: Settings, key: str = "num_local_experts") -> Config:
    return {
        key: settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
    }


def _rows(settings: Settings, tensor_name: str) -> int:
    """For sizes that older converters did not write."""
    tensor = settings.header.tensors.get(tensor_name)
    if tensor is None or len(tensor.shape) < 2:
        raise settings.header.damaged(f"has no matrix {tensor_name}")
    return tensor.shape[-2]


def _windows(settings: Settings, config: Config, period: int, size: int = 0) -> Config:
    """The last layer of each period has no window."""
    layers, key = range(config["num_hidden_layers"]), "attention.sliding_window_pattern"
    size = settings.get("attention.sliding_window", size)
    slides = settings.header.metadata.get(f"{settings.architecture}.{key}")
    if not isinstance(slides, list):
        period = settings.count(key, period)
        slides = [(layer + 1) % period for layer in layers]
    if len(slides) != len(layers):
        raise settings.unsupported(key)
    kinds = ["sliding_attention" if slide and size else "full_attention" for slide in slides]
    return {"sliding_window": size or None, "layer_types": kinds}


def _llama(settings: Settings, config: Config) -> Config:
    if not settings.get("expert_count", 0):
        return {}
    return {"model_type": "mixtral", **_experts(settings)}


def _mistral3(settings: Settings, config: Config) -> Config:
    if not (beta := settings.get("attention.temperature_scale", 0.0)):
        return _llama(settings, config)
    rope = {
        "rope_type": "default",
        "rope_theta": config["rope_theta"],
        "llama_4_scaling_beta": beta,
        "original_max_position_embeddings": settings.count("rope.scaling.original_context_length"),
    }
    return {"model_type": "ministral3", "rope_parameters": rope | config.get("rope_scaling", {})}


def _qwen_moe(settings: Settings, config: Config) -> Config:
    return _experts(settings, "num_experts") | {
        "moe_intermediate_size": _rows(settings, "blk.0.ffn_up_exps.weight")
        if not settings.has("expert_feed_forward_length")
        else settings.count("expert_feed_forward_length"),
        "decoder_sparse_step": 1,
        "mlp_only_layers": [
            layer
            for layer in range(config["num_hidden_layers"])
            if f"blk.{layer}.ffn_up.weight" in settings.header.tensors
        ],
        "norm_topk_prob": settings.architecture == "qwen3moe",
    }


def _qwen2_moe(settings: Settings, config: Config) -> Config:
    shared = _rows(settings, "blk.0.ffn_up_shexp.weight")
    return _qwen_moe(settings, config) | {"shared_expert_intermediate_size": shared}


def _query_scalar(config: Config, layers_of_27b: int) -> int:
    """No key holds it. The 27B models differ from the rest, and llama.cpp knows them by depth."""
    if config["num_hidden_layers"] == layers_of_27b:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])


def _gemma(settings: Settings, config: Config) -> Config:
    return {"hidden_activation": "gelu_pytorch_tanh"}


def _gemma2(settings: Settings, config: Config) -> Config:
    return _windows(settings, config, 2, 4096) | {
        "query_pre_attn_scalar": _query_scalar(config, 46),
        "attn_logit_softcapping": settings.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": settings.get("final_logit_softcapping", 30.0),
    }


def _gemma3(settings: Settings, config: Config) -> Config:
    if settings.get("final_logit_softcapping", 0.0):
        raise settings.unsupported("final_logit_softcapping")
    windows = _windows(settings, config, 6)
    if "full_attention" not in windows["layer_types"]:  # fewer layers than a period
        windows["sliding_window_pattern"] = len(windows.pop("layer_types")) + 1
    return windows | {
        "query_pre_attn_scalar": _query_scalar(config, 62),
        "rope_local_base_freq": settings.get("rope.freq_base_swa", 10000.0),
    }


def _phi3(settings: Settings, config: Config) -> Config:
    window = settings.get("attention.sliding_window", 0)
    return {
        "partial_rotary_factor": _rotated(settings, config) / config["head_dim"],
        "sliding_window": window if 0 < window < config["max_position_embeddings"] else None,
    }


def _granite(settings: Settings, config: Config) -> Config:
    if not settings.get("rope.scaling.finetuned", True):  # Granite's way to turn RoPE off
        raise settings.unsupported("rope.scaling.finetuned")
    multipliers = {
        "attention_multiplier": settings.get("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": settings.get("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": settings.get("residual_scale", 0.0) or 1.0,
        "logits_scaling": settings.get("logit_scale", 0.0) or 1.0,
    }
    if not settings.get("expert_count", 0):
        return multipliers
    return multipliers | _experts(settings) | {"model_type": "granitemoe"}


def _olmo2(settings: Settings, config: Config) -> Config:
    if not settings.get("attention.sliding_window", 0):
        return {}
    return _windows(settings, config, 4) | {
        "model_type": "olmo3",
        "rope_local_base_freq": settings.get("rope.freq_base_swa", config["rope_theta"]),
    }


def _smollm3(settings: Settings, config: Config) -> Config:
    rotates = settings.header.items("smollm3.attention.rope_pattern", bool)
    return {"no_rope_layers": [int(flag) for flag in rotates] or None}


def _gpt_oss(settings: Settings, config: Config) -> Config:
    extras = _experts(settings) | _windows(settings, config, 2)
    if scaling := config.get("rope_scaling"):
        extras["rope_scaling"] = {"truncate": False} | scaling
    return extras


_GRANITE = Architecture(
    "granite", _granite, interleaves=True, modules=("block_sparse_moe.router.layer",)
)
ARCHITECTURES = {
    "gemma": Architecture("gemma", _gemma, norms_include_one=True),
    "gemma2": Architecture("gemma2", _gemma2, norms_include_one=True),
    "gemma3": Architecture("gemma3_text", _gemma3, norms_include_one=True),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, modules=("mlp.router", "self_attn.sinks")),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "llama": Architecture("llama", _llama, interleaves=True),
    "mistral3": Architecture("llama", _mistral3, interleaves=True),
    "olmo2": Architecture("olmo2", _olmo2),
    "olmoe": Architecture("olmoe", lambda settings, _: _experts(settings, "num_experts")),
    "phi3": Architecture("phi3", _phi3, modules=("self_attn.qkv_proj", "mlp.gate_up_proj")),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", _qwen2_moe),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen_moe),
    "smollm3": Architecture("smollm3", _smollm3, interleaves=True),
}
# llama.cpp's converter calls Mistral "llama", but others write this.
ALIASES = {"mistral": "llama"}


def architecture_of(header: Header) -> Architecture:
    kind, name = header.get("general.type", str), header.get("general.architecture", str)
    if kind not in (None, "model") or name == "clip":
        raise UnsupportedError(
            f"{header.path} is not a language model: its type is {kind or 'mmproj'!r}. "
            "Give the file of the model that it goes with."
        )
    name = header.require("general.architecture", str)
    if (found := ARCHITECTURES.get(ALIASES.get(name, name))) is None:
        raise UnsupportedError(
            f"{header.path} has the architecture {name!r}. In GGUF files mlxq reads "
            f"{', '.join(ARCHITECTURES)}. Use a safetensors copy of the model."
        )
    return found


def config_of(header: Header) -> Config:
    """Reads no tensor but RoPE's few factors."""
    architecture, settings = architecture_of(header), Settings(header)
    if not settings.get("attention.causal", True):
        raise settings.unsupported("attention.causal")
    if (layers := settings.count("block_count")) > _MAX_LAYERS:
        raise header.damaged(f"claims to have {layers:,} layers")
    hidden, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    config: Config = {
        "model_type": architecture.model_type,
        "vocab_size": _rows(settings, "token_embd.weight"),
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": settings.count("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.count("attention.head_count_kv", heads),
        "head_dim": settings.count("attention.key_length", hidden // heads),
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon", 1e-5),
        "rope_theta": settings.get("rope.freq_base", 10000.0),
        "attention_bias": settings.has_tensor(".attn_q.bias"),
        "mlp_bias": settings.has_tensor(".ffn_up.bias"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    if scaling := _rope_scaling(settings, config):
        config["rope_scaling"] = scaling
    config |= architecture.extras(settings, config)
    if _rotated(settings, config) != config["head_dim"] and "partial_rotary_factor" not in config:
        raise settings.unsupported("rope.dimension_count")
    return config


def _rotated(settings: Settings, config: Config) -> int:
    return settings.count("rope.dimension_count", config["head_dim"])


def _rope_scaling(settings: Settings, config: Config) -> Config | None:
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
    if settings.has("rope.scaling.yarn_truncate"):
        scaling["truncate"] = settings.get("rope.scaling.yarn_truncate", True)
    return scaling


def _factors(settings: Settings, config: Config, name: str) -> list[float] | None:
    if (tensor := settings.header.tensors.get(name)) is None:
        return None
    pairs = _rotated(settings, config) // 2
    if tensor.dtype not in FLOATS or tensor.shape != (pairs,):
        raise tensor.damaged(f"should be {pairs} floats, one for each pair that RoPE turns")
    factors = tensor.read().astype(np.float64)
    if not (factors > 0).all():
        raise tensor.damaged("has factors that are not positive")
    return [float(factor) for factor in factors]
