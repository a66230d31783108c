"""Working out where every tensor goes, from headers and small tensors alone."""

from collections import Counter
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlxq.arrays import FLOAT_TYPES, to_mlx
from mlxq.checkpoint.folder import Checkpoint, text_config
from mlxq.checkpoint.tensors import FLOATS, Tensor
from mlxq.formats.base import Contents, Source, dense_source
from mlxq.model import tracing
from mlxq.model.architecture import Architecture, parameter_shapes
from mlxq.model.assembly import MIN_COLUMNS, decoded
from mlxq.model.config import untied
from mlxq.model.matching import match
from mlxq.model.names import renamer
from mlxq.model.placement import Placement
from mlxq.model.tracing import Value

_HEAD = "lm_head.weight"
_TYPE_NAMES = {"F16": "float16", "BF16": "bfloat16"}


@dataclass
class Plan:
    architecture: Architecture
    model: nn.Module  # without its weights
    values: dict[str, Value]
    # A head of its own for an architecture that only knows tied ones, by the embedding's path.
    extra_heads: dict[str, Placement]


def make_plan(checkpoint: Checkpoint, contents: Contents) -> Plan:
    sources, tensors = dict(contents.packed), {}
    for name, tensor in contents.plain.items():
        if _is_matrix(tensor):
            sources[name] = dense_source(tensor)
        else:
            tensors[name] = tensor

    config = contents.config
    head = next((source for name, source in sources.items() if name.endswith(_HEAD)), None)
    tied = text_config(config).get("tie_word_embeddings", config.get("tie_word_embeddings"))
    # A packed head is used even beside a tied config; a dense one is then only a copy.
    uses_head = head is not None and (head.packed or not tied)
    architecture = Architecture(untied(config) if uses_head else config, checkpoint.config_path)

    rename = renamer(architecture.model_type)
    model, values = tracing.sanitize(
        architecture,
        {rename(name): source for name, source in sources.items()},
        {rename(name): _widened(to_mlx(tensor.read())) for name, tensor in tensors.items()},
        lambda source: _widened(decoded(Placement.whole(source), source.shape[-1])),
    )
    shapes = parameter_shapes(model)
    extra_heads = {}
    if head is not None and not any(name.endswith(_HEAD) for name in shapes):
        placed = [name for name, value in values.items() if _holds(value, head)]
        if not any(name in shapes for name in placed):
            values = {name: value for name, value in values.items() if name not in placed}
            extra_heads = _head_for_embedding(model, head) if uses_head else {}
    return Plan(architecture, model, match(architecture, shapes, values), extra_heads)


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


def _holds(value: Value, source: Source) -> bool:
    return isinstance(value, Placement) and value.first_source is source


def _head_for_embedding(model: nn.Module, head: Source) -> dict[str, Placement]:
    for path, module in sorted(model.named_modules(), key=lambda item: len(item[0])):
        if type(module) is nn.Embedding and (
            fitted := Placement.whole(head).fitted(module.weight.shape)
        ):
            return {path: fitted}
    raise head.tensor.damaged("is a head that fits none of the model's embeddings")
