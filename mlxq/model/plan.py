"""Working out where every tensor goes, from headers and small tensors alone."""

from collections import Counter
from dataclasses import dataclass, replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.arrays import FLOAT_TYPES, to_mlx
from mlxq.checkpoint.folder import Checkpoint, text_config
from mlxq.checkpoint.tensors import FLOATS, Tensor
from mlxq.formats.base import Contents, Source, dense_source
from mlxq.model import tracing
from mlxq.model.architecture import Architecture, parameter_shapes
from mlxq.model.assembly import MIN_COLUMNS, decoded
from mlxq.model.config import with_tying
from mlxq.model.corrections import correct
from mlxq.model.matching import match
from mlxq.model.multimodal import TowerWeights, split_off_towers
from mlxq.model.names import TRANSPOSED_STACKS, renamer
from mlxq.model.placement import Placement
from mlxq.model.tracing import Value
from mlxq.schemes.base import Matrix

_HEAD = "lm_head.weight"
_HEADS = (_HEAD, "embed_out.weight")
_OFFSET_NORMS = ("layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight")
_TYPE_NAMES = {"F16": "float16", "BF16": "bfloat16"}


@dataclass
class Plan:
    architecture: Architecture
    model: nn.Module  # without its weights
    values: dict[str, Value]
    # A head of its own for an architecture that only knows tied ones, by the embedding's path.
    extra_heads: dict[str, Placement]
    towers: TowerWeights | None  # of a vision model; the rest of the plan is its decoder


def make_plan(checkpoint: Checkpoint, contents: Contents) -> Plan:
    contents, towers = split_off_towers(checkpoint, contents)
    sources, tensors = _matrices_and_rest(contents)

    config = contents.config
    head = next((source for name, source in sources.items() if name.endswith(_HEAD)), None)
    stated = [part.get("tie_word_embeddings") for part in (config, text_config(config))]
    ties = {bool(tie) for tie in stated if tie is not None}
    # A packed head is used even beside a tied config; a dense one is then only a copy.
    uses_head = head is not None and (head.packed or ties != {True})
    is_tied = head is None and True in ties
    if uses_head or is_tied:
        config = with_tying(config, is_tied)
    architecture = Architecture(config, checkpoint.config_path)

    if architecture.model_type in TRANSPOSED_STACKS:
        sources |= _upright_stacks(sources, text_config(config).get("hidden_size"))
    # A llama4_text with experts is run inside the wrapper, and one without is not.
    is_bare_llama4 = architecture.config["model_type"] == "llama4_text"
    small = {name: tensor.read() for name, tensor in tensors.items()} | contents.computed
    rename = renamer("" if is_bare_llama4 else architecture.model_type)
    model, values = tracing.sanitize(
        architecture,
        {rename(name): source for name, source in sources.items()},
        {rename(name): _widened(to_mlx(values)) for name, values in small.items()},
        lambda source: _widened(decoded(Placement.whole(source), source.shape[-1])),
    )
    for path, module in model.named_modules():
        if path in contents.added_biases and type(module) is nn.Linear:
            module.bias = mx.zeros(module.weight.shape[:1])
    if architecture.model_type == "qwen3_next" and any(
        name.endswith(".experts.gate_up_proj") for name in sources
    ):
        # Its sanitize takes fused experts as a sign that the norms already have their + 1.
        for name, value in values.items():
            if name.endswith(_OFFSET_NORMS) and isinstance(value, mx.array):
                values[name] = value + 1
    correct(architecture, model, values)
    shapes = parameter_shapes(model)
    if is_tied:
        values |= _tied_heads(model, shapes, values)
    extra_heads = {}
    if head is not None and not any(name.endswith(_HEAD) for name in shapes):
        placed = [name for name, value in values.items() if _holds(value, head)]
        if not any(name in shapes for name in placed):
            values = {name: value for name, value in values.items() if name not in placed}
            extra_heads = _head_for_embedding(model, head) if uses_head else {}
    matched = match(architecture, shapes, values, contents.bias_padding)
    return Plan(architecture, model, matched, extra_heads, towers)


def traced(architecture: Architecture, contents: Contents) -> tuple[nn.Module, dict[str, Value]]:
    """A module that is not a language model, and `contents` under the names that it uses."""
    sources, tensors = _matrices_and_rest(contents)
    small = {name: tensor.read() for name, tensor in tensors.items()} | contents.computed
    return tracing.sanitize(
        architecture,
        sources,
        {name: _widened(to_mlx(values)) for name, values in small.items()},
        lambda source: _widened(decoded(Placement.whole(source), source.shape[-1])),
    )


def checkpoint_dtype(contents: Contents) -> mx.Dtype:
    """The float type that the model was saved in. The config is trusted unless no tensor agrees."""
    stored: Counter[str] = Counter()
    for tensor in contents.plain.values():
        if tensor.dtype in _TYPE_NAMES:
            stored[_TYPE_NAMES[tensor.dtype]] += tensor.size
    configs = (contents.config, text_config(contents.config))
    stated = [str(config.get(key)) for config in configs for key in ("dtype", "torch_dtype")]
    for name in stated:
        if name in stored or (name in FLOAT_TYPES and not stored):
            return FLOAT_TYPES[name]
    return FLOAT_TYPES[max(stored, key=stored.__getitem__, default="float32")]


def _matrices_and_rest(contents: Contents) -> tuple[dict[str, Source], dict[str, Tensor]]:
    sources, tensors = dict(contents.packed), {}
    for name, tensor in contents.plain.items():
        if _is_matrix(tensor):
            sources[name] = dense_source(tensor)
        else:
            tensors[name] = tensor
    return sources, tensors


def _is_matrix(tensor: Tensor) -> bool:
    return (
        tensor.dtype in FLOATS
        and len(tensor.shape) in (2, 3)
        and tensor.shape[-1] >= MIN_COLUMNS
        and min(tensor.shape) > 1
        and "conv" not in tensor.name.rsplit(".", 2)[-2:][0]
    )


def _widened(array: mx.array) -> mx.array:
    """sanitize's arithmetic, such as adding 1 to a norm, must not round. Stacks are too large."""
    is_stack = array.ndim == 3 and array.size > 1 << 24
    return (
        array.astype(mx.float32)
        if mx.issubdtype(array.dtype, mx.floating) and not is_stack
        else array
    )


def _upright_stacks(sources: dict[str, Source], hidden_size: object) -> dict[str, Source]:
    upright = {}
    for name, down in sources.items():
        if name.endswith(".experts.down_proj") and down.shape[2:] == (hidden_size,):
            for key in (name, name.removesuffix("down_proj") + "gate_up_proj"):
                if key in sources and not sources[key].packed and len(sources[key].shape) == 3:
                    upright[key] = _transposed(sources[key])
    return upright


def _transposed(stack: Source) -> Source:
    count, inputs, outputs = stack.shape

    def read(start: int, stop: int) -> Matrix:
        first, last = start // outputs, -(-stop // outputs)
        matrix = stack.read(first * inputs, last * inputs)
        codes = matrix.arrays["codes"].reshape(-1, inputs, outputs).swapaxes(1, 2)
        rows = codes.reshape(-1, inputs)[start - first * outputs : stop - first * outputs]
        return Matrix(matrix.encoding, inputs, {"codes": np.ascontiguousarray(rows)})

    return replace(stack, shape=(count, outputs, inputs), read=read)


def _tied_heads(
    model: nn.Module, shapes: dict[str, tuple[int, ...]], values: dict[str, Value]
) -> dict[str, Value]:
    """The embedding once more, for an architecture that only knows heads of their own."""
    embeddings = [
        f"{path}.weight" for path, module in model.named_modules() if type(module) is nn.Embedding
    ]
    return {
        head: values[embedding]
        for head in shapes
        if head.endswith(_HEADS) and head not in values
        for embedding in embeddings
        if embedding in values and shapes[embedding] == shapes[head]
    }


def _holds(value: Value, source: Source) -> bool:
    return isinstance(value, Placement) and value.first_source is source


def _head_for_embedding(model: nn.Module, head: Source) -> dict[str, Placement]:
    for path, module in sorted(model.named_modules(), key=lambda item: len(item[0])):
        if type(module) is nn.Embedding and (
            fitted := Placement.whole(head).fitted(module.weight.shape)
        ):
            return {path: fitted}
    raise head.tensor.damaged("is a head that fits none of the model's embeddings")
