"""Turning matched weights into layers, and putting them in the model."""

from collections.abc import Hashable, Sequence

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from mlxq import upstream
from mlxq.arrays import host_view, narrowed, to_mlx
from mlxq.backends.base import Backend, Use
from mlxq.backends.reference import ReferenceBackend
from mlxq.model.architecture import parameter_shapes
from mlxq.model.layers import JoinedLayer, Layer, MixedExperts, PackedEmbedding, PackedLayer
from mlxq.model.placement import Placement, Run, Runs, row_count
from mlxq.model.reading import dense_matrix, read_weight
from mlxq.model.tracing import Value
from mlxq.schemes.base import Matrix, Weight
from mlxq.schemes.dense import Dense

# By exact type: a subclass may compute something else.
_USES: dict[type, Use] = {
    nn.Linear: Use.LINEAR,
    nn.Embedding: Use.EMBEDDING,
    upstream.SwitchLinear: Use.EXPERTS,
}
# Narrower matrices gain nothing from a kernel, and some architectures modify theirs.
MIN_COLUMNS = 16


def fill_model(model: nn.Module, values: dict[str, Value], backend: Backend) -> None:
    """Consumes `values`, so that each input is freed as its layer is made."""
    modules = dict(model.named_modules())
    shapes = parameter_shapes(model)
    may_cast = getattr(model, "cast_predicate", None) or (lambda name: True)
    layers: dict[str, Layer] = {}
    parameters = {}
    for name in list(values):
        value = values.pop(name)
        path, _, role = name.rpartition(".")
        use = _USES.get(type(modules.get(path))) if role == "weight" else None
        if use and shapes[name][-1] >= MIN_COLUMNS:
            layers[path] = make_layer(value, use, shapes[name][-1], backend)
        else:
            array = decoded(value, shapes[name][-1]) if isinstance(value, Placement) else value
            if mx.issubdtype(array.dtype, mx.floating):
                array = array.astype(backend.dtype if may_cast(name) else mx.float32)
            parameters[name] = mx.contiguous(array)
            mx.eval(parameters[name])
    for path, layer in layers.items():
        if (bias := parameters.pop(f"{path}.bias", None)) is not None:
            layer.bias = bias
    model.update(tree_unflatten(list(parameters.items())))
    model.update_modules(tree_unflatten(list(layers.items())))


def make_layer(value: Value, use: Use, inputs: int, backend: Backend) -> Layer:
    if use is Use.EMBEDDING:
        if isinstance(value, Placement) and not _serves_lookups(value, inputs):
            value = decoded(value, inputs)
        if isinstance(value, Placement):
            weight = read_weight(value.matrices, backend)
        else:
            weight = _dense_weight(value)
        return PackedEmbedding(backend.prepare(weight, use), backend.dtype)
    if not isinstance(value, Placement):
        return PackedLayer(backend.prepare(_dense_weight(value), use), inputs)

    def stack(experts: Sequence[Sequence[Runs]]) -> Layer:
        parts = [
            PackedLayer(backend.prepare(read_weight(part, backend), use), inputs)
            for part in zip(*experts, strict=True)
        ]
        return parts[0] if len(parts) == 1 else JoinedLayer(parts)

    experts = [_uniform_parts(runs) for runs in value.matrices]
    alike: dict[Hashable, list[int]] = {}
    for index, parts in enumerate(experts):
        kind = tuple((layout, row_count(runs)) for layout, runs in parts)
        alike.setdefault(kind, []).append(index)
    members = list(alike.values())
    stacks = [stack([[runs for _, runs in experts[index]] for index in own]) for own in members]
    return stacks[0] if len(stacks) == 1 else MixedExperts(stacks, members)


def decoded(placement: Placement, inputs: int) -> mx.array:
    """The placed weight as an ordinary array: float32, unless it is stored dense."""

    def matrix(runs: Runs) -> mx.array:
        weights = [
            read_weight([part], ReferenceBackend(mx.float32)) for _, part in _uniform_parts(runs)
        ]
        return mx.concatenate(
            [
                w.arrays["codes"] if isinstance(w.encoding, Dense) else dense_matrix(w, inputs)
                for w in weights
            ]
        )

    matrices = [matrix(runs) for runs in placement.matrices]
    return mx.stack(matrices) if placement.stacked else matrices[0]


def _layout(run: Run) -> Matrix:
    return run.source.read(0, 0)


def _uniform_parts(runs: Runs) -> list[tuple[Hashable, Runs]]:
    """`runs` in the fewest consecutive groups that can each be one weight, with their layouts."""
    parts: list[tuple[Hashable, Runs]] = []
    for run in runs:
        matrix = _layout(run)
        if (
            parts
            and parts[-1][0] == matrix.layout
            and (not matrix.shared or parts[-1][1][-1].source is run.source)
        ):
            parts[-1] = (matrix.layout, (*parts[-1][1], run))
        else:
            parts.append((matrix.layout, (run,)))
    return parts


def _serves_lookups(placement: Placement, inputs: int) -> bool:
    runs = placement.matrices[0]
    matrix = _layout(runs[0])
    plain_rows = matrix.columns == inputs and not matrix.shared and matrix.encoding.row_block == 1
    return plain_rows and len(_uniform_parts(runs)) == 1


def _dense_weight(array: mx.array) -> Weight:
    matrix = mx.contiguous(array.reshape(-1, array.shape[-1]))
    if matrix.dtype not in (mx.float16, mx.bfloat16):  # widened for sanitize, or decoded
        matrix = to_mlx(narrowed(host_view(matrix.astype(mx.float32))))
    mx.eval(matrix)
    experts = array.shape[0] if array.ndim == 3 else 1
    return Weight(Dense(), experts, array.shape[-2], array.shape[-1], {"codes": matrix})
