"""Where mlx-lm's class computes something other than what the config says, and no key mends it.

A correction changes one model instance. A setting that none covers is refused.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq import upstream
from mlxq.checkpoint.folder import text_config
from mlxq.model.architecture import Architecture, parameter_shapes
from mlxq.model.config import SLIDING, Config, rope_type
from mlxq.model.rotary import correct_scaling
from mlxq.model.substitution import Mixin, extend, rebind

# What a class computes if it has no field for the key.
_ASSUMED: dict[str, Any] = {
    "add_cross_attention": False,
    "clip_qkv": None,
    "rope_interleave": True,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_bidirectional_attention": False,
}
# The same for one architecture, whether or not it has the field.
_ASSUMED_BY: dict[str, dict[str, Any]] = {
    # Its sanitize folds multipliers into weights, and not into their biases.
    "falcon_h1": dict.fromkeys(
        ("attention_bias", "mamba_proj_bias", "mlp_bias", "projectors_bias"), False
    ),
    # Otherwise transformers interleaves q, k and v by head.
    "gpt_bigcode": {"multi_query": True},
    "gpt_oss": {"swiglu_alpha": 1.702, "swiglu_limit": 7},
    "qwen2_moe": {"norm_topk_prob": False},
    "recurrent_gemma": {"partial_rotary_factor": 0.5},
}
_SHARED = ("k_proj", "v_proj", "k_norm")
_ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function", "mlp_hidden_act")
# A part of an activation's name in configs, and the names that code which applies it mentions.
_ACTIVATIONS = {
    "gelu": ("gelu", "geglu"),
    "relu": ("relu",),
    "silu": ("silu", "swiglu", "sigmoid"),
    "swish": ("silu", "swiglu", "sigmoid"),
    "swiglu": ("silu", "swiglu", "sigmoid"),
}


def correct(architecture: Architecture, model: nn.Module, tensors: dict[str, Any]) -> None:
    """`tensors` are the checkpoint's, by the model's names. Those made needless are removed."""
    config = text_config(architecture.config)
    before = parameter_shapes(model)
    try:
        _refuse_what_is_ignored(architecture, model, config)
        for correction in _CORRECTIONS.get(architecture.text_type, ()):
            correction(model, config)
        correct_scaling(model, config)
        _follow_biases(model, config, tensors)
        _add_router_biases(model, tensors)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise architecture.unusable(error) from error
    for name in before.keys() - parameter_shapes(model).keys():
        tensors.pop(name, None)


def _refuse_what_is_ignored(architecture: Architecture, model: nn.Module, config: Config) -> None:
    classes = {type(module) for module in model.modules()}
    fields = {
        field.name
        for source in {cls.__module__ for cls in classes}
        for member in vars(sys.modules[source]).values()
        if dataclasses.is_dataclass(member)
        for field in dataclasses.fields(member)
    }
    assumed = {key: value for key, value in _ASSUMED.items() if key not in fields}
    assumed |= _ASSUMED_BY.get(architecture.text_type, {})
    if architecture.config["model_type"] == "llama4" and config.get("no_rope_layers"):
        assumed["no_rope_layers"] = [int(i % 4 != 3) for i in range(len(model.layers))]
    if architecture.text_type == "minicpm3" and rope_type(config) != "longrope":
        assumed["rope_scaling"] = {}
    for key, value in assumed.items():
        # Gemma 4 says "vision" where only images are seen from both sides.
        if config.get(key) not in (value, None, "vision"):
            raise architecture.unsupported(key, config[key])
    key = next((key for key in _ACTIVATION_KEYS if isinstance(config.get(key), str)), "")
    if key and key not in fields:
        stated = config[key].lower()
        signs = next((v for name, v in _ACTIVATIONS.items() if name in stated), (stated,))
        code = " ".join(
            name
            for cls in classes
            for member in vars(cls).values()
            if isinstance(member, FunctionType)
            for name in member.__code__.co_names
        )
        if not any(sign in code.lower() for sign in signs):
            raise architecture.unsupported(key, config[key])


def _follow_biases(model: nn.Module, config: Config, tensors: Mapping[str, Any]) -> None:
    """Many classes ignore keys like `attention_bias`. Where there is one, the tensors decide."""
    stated = {
        value for key, value in config.items() if key.endswith("_bias") and type(value) is bool
    }
    for path, module in model.named_modules():
        if type(module) is nn.Linear and f"{path}.weight" in tensors:
            if f"{path}.bias" not in tensors:
                if False in stated:
                    module.pop("bias", None)
            elif True in stated and "bias" not in module:
                module.bias = mx.zeros(module.weight.shape[0])


def _having(model: nn.Module, child: str) -> list[Any]:
    return [module for module in model.modules() if child in module]


class _Windowed(Mixin):
    window: int

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        *others, mask, cache = *args, *kwargs.values()
        offset = 0 if cache is None else cache.offset
        if not isinstance(offset, int) or offset + x.shape[1] > self.window:
            mask = upstream.create_attention_mask(x, cache, self.window, return_array=True)
        return super().__call__(x, *others, mask, cache)


def _slide(model: nn.Module, config: Config) -> None:
    """Masks what lies outside the window. The caches still keep it."""
    for layer, slides in zip(model.layers, config.get(SLIDING, ()), strict=False):
        if slides:
            layer.self_attn.window = int(config["sliding_window"])
            extend(layer.self_attn, _Windowed)


def _sliding_theta(model: nn.Module, config: Config) -> None:
    for owner in _having(model, "rope"):
        kinds = config.get("layer_types")
        if kinds and kinds[owner.layer_idx] == "sliding_attention":
            owner.rope.base = config.get("rope_local_base_freq", owner.rope.base)


def _stated_theta(model: nn.Module, config: Config) -> None:
    for owner in _having(model, "rope"):
        owner.rope.base = config["rope_theta"]


def _partial_rotary(model: nn.Module, config: Config) -> None:
    for owner in _having(model, "rope"):
        owner.rope.dims = int(owner.rope.dims * config.get("partial_rotary_factor", 0.5))


def _stated_gelu(model: nn.Module, config: Config) -> None:
    is_exact = (config.get("hidden_act") or config.get("activation_function")) == "gelu"
    # Gemma's first configs say "gelu" for the approximation that it was trained with.
    gelu = nn.gelu if is_exact and config["model_type"] != "gemma" else nn.gelu_approx
    scope = {"nn": SimpleNamespace(**vars(nn) | {"gelu": gelu, "gelu_approx": gelu})}
    for owner in _having(model, "mlp"):
        rebind(owner.mlp, scope)


def _unrounded_embedding_scale(model: nn.Module, config: Config) -> None:
    """The class rounds the scale to bfloat16, whatever the activations' type."""
    for owner in _having(model, "embed_tokens"):
        rebind(owner, {"mx": SimpleNamespace(**vars(mx) | {"bfloat16": mx.float32})})


class _AdditiveMask(Mixin):
    """Phi-3-small adds a mask of booleans to its scores, which lets a token see later ones."""

    def _block_sparse_attention(self, q: Any, k: Any, v: Any, scale: float, mask: Any) -> Any:
        if mask is not None:
            mask = mx.where(mask, 0, mx.finfo(q.dtype).min).astype(q.dtype)
            mask = mask[:, None] if mask.ndim == 4 else mask
        return super()._block_sparse_attention(q, k, v, scale, mask)  # type: ignore[misc]


def _mask_sparse_attention(model: nn.Module, config: Config) -> None:
    for attention in _having(model, "query_key_value"):
        extend(attention, _AdditiveMask)


def _norm_epsilon(model: nn.Module, config: Config) -> None:
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            module.eps = config.get("layer_norm_epsilon", module.eps)


class _GroupedNorm(Mixin):
    groups: int

    def __call__(self, x: mx.array, gate: mx.array) -> mx.array:
        grouped = mx.unflatten(nn.silu(gate) * x, -1, (self.groups, -1))
        y: mx.array = mx.fast.rms_norm(grouped, None, self.eps).flatten(-2) * self.weight
        return y


def _norm_by_group(model: nn.Module, config: Config) -> None:
    for mixer in _having(model, "dt_bias"):
        mixer.norm.groups = mixer.n_groups
        extend(mixer.norm, _GroupedNorm)


class _AlwaysCached(Mixin):
    def __call__(self, inputs: mx.array, cache: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(inputs, cache or self.make_cache(), *args, **kwargs)


def _share_keys(model: nn.Module, config: Config) -> None:
    """Gemma 3n's last layers reach earlier ones' keys only through a cache, and need no others."""
    extend(model, _AlwaysCached)
    for attention in _having(model, "k_proj"):
        if attention.is_kv_shared_layer:
            for child in _SHARED:
                del attention[child]


class _Scaled(Mixin):
    factor: float

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs) * self.factor


def _scale_tied_logits(model: nn.Module, config: Config) -> None:
    if model.args.tie_word_embeddings:
        model.model.factor = model.args.dim_model_base / model.args.hidden_size
        extend(model.model, _Scaled)


def _attention_multipliers(model: nn.Module, config: Config) -> None:
    """Falcon-H1's sanitize folds every multiplier into the weights, but for these two."""
    for layer in model.layers:
        layer.self_attn.scale *= model.args.key_multiplier
        if model.args.attention_in_multiplier != 1:
            layer.self_attn.factor = model.args.attention_in_multiplier
            extend(layer.self_attn, _Scaled)


def _mix(block: Any, x: mx.array, preference: mx.array, scores: mx.array, k: int) -> Any:
    chosen = mx.argpartition(-preference, k - 1, axis=-1)[..., :k]
    weights = mx.take_along_axis(scores, chosen, axis=-1)
    return (block.switch_mlp(x, chosen) * weights[..., None]).sum(axis=-2), weights


class _UnnormalisedRouter(Mixin):
    """Jamba takes the softmax over all experts, and not over the chosen ones."""

    def __call__(self, x: mx.array) -> Any:
        scores = mx.softmax(self.router(x), axis=-1, precise=True)
        return _mix(self, x, scores, scores, self.num_experts_per_tok)[0]


def _route_unnormalised(model: nn.Module, config: Config) -> None:
    for block in _having(model, "router"):
        extend(block, _UnnormalisedRouter)


class _BiasedRouter(Mixin):
    """ERNIE's bias sways the choice of experts, but not their weights."""

    def __call__(self, x: mx.array) -> Any:
        scores = self.gate_act(self.gate(x).astype(mx.float32))
        y, weights = _mix(self, x, scores + self.choice_bias, scores, self.k)
        y = (y / mx.maximum(weights.sum(axis=-1, keepdims=True), 1e-12)).astype(x.dtype)
        return y if self.shared_experts is None else y + self.shared_experts(x)


def _add_router_biases(model: nn.Module, tensors: Mapping[str, Any]) -> None:
    for path, block in model.named_modules():
        if f"{path}.choice_bias" in tensors and "gate_act" in block:
            block.choice_bias = mx.zeros(block.gate.weight.shape[0])
            extend(block, _BiasedRouter)
            # Its entries are large and close together, so 16 bits would reorder them.
            model.cast_predicate = lambda name: not name.endswith(".choice_bias")


_CORRECTIONS: dict[str, tuple[Callable[[nn.Module, Config], None], ...]] = {
    "falcon_h1": (_attention_multipliers,),
    "falcon_mamba": (_norm_epsilon,),
    "gemma": (_stated_gelu,),
    "gemma2": (_slide,),
    "gemma3_text": (_unrounded_embedding_scale,),
    "gemma3n": (_share_keys,),
    "gemma3n_text": (_share_keys,),
    "glm": (_partial_rotary,),
    "gpt2": (_stated_gelu,),
    "gpt_bigcode": (_stated_gelu,),
    "gpt_neox": (_stated_gelu,),
    "jamba": (_route_unnormalised,),
    "mamba": (_norm_epsilon,),
    "mamba2": (_norm_epsilon, _norm_by_group),
    "minicpm3": (_scale_tied_logits,),
    "ministral3": (_slide,),
    "mistral": (_slide,),
    "mixtral": (_slide,),
    "olmo3": (_sliding_theta,),
    "phi": (_stated_gelu,),
    "phi3": (_slide,),
    "phi3small": (_mask_sparse_attention,),
    "phimoe": (_slide,),
    "qwen2": (_slide,),
    "qwen2_moe": (_slide,),
    "qwen3": (_slide,),
    "qwen3_moe": (_slide,),
    "recurrent_gemma": (_stated_theta,),
    "starcoder2": (_slide, _stated_gelu),
}
