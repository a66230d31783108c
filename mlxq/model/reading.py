"""Reading placed rows into their final arrays, a stripe at a time."""

from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np

from mlxq.arrays import HostArray, round_up, to_mlx
from mlxq.backends.base import Backend
from mlxq.model.placement import Run, Runs, row_count
from mlxq.schemes.base import FACTOR, ORDER, SHIFT, Matrix, Weight

_STRIPE_WEIGHTS = 1 << 24


def read_weight(matrices: Sequence[Runs], backend: Backend) -> Weight:
    """One weight from matrices that have the same layout and the same number of rows."""
    layout = matrices[0][0].source.read(0, 0)
    experts, rows = len(matrices), row_count(matrices[0])
    stored_rows = round_up(rows, layout.encoding.row_padding)
    shapes = {name: (experts * stored_rows, *a.shape[1:]) for name, a in layout.arrays.items()}
    codes, codes_view = backend.allocate(shapes.pop("codes"), layout.arrays["codes"].dtype)
    others = {name: np.empty(shape, layout.arrays[name].dtype) for name, shape in shapes.items()}
    targets = {"codes": codes_view, **others}
    shared = {name: np.empty((experts, *a.shape), a.dtype) for name, a in layout.shared.items()}

    for expert, runs in enumerate(matrices):
        at, end = expert * stored_rows, (expert + 1) * stored_rows
        for run in runs:
            for stripe in _stripes(run):
                count = len(stripe.arrays["codes"])
                for name, target in targets.items():
                    target[at : at + count] = stripe.arrays[name]
                at += count
        for name, target in shared.items():
            target[expert] = stripe.shared[name]
        for target in targets.values():
            target[at:end] = target[at - 1]  # padding repeats a row, so it is as valid as any

    encoding, others = layout.encoding.compacted(others)
    arrays = {"codes": codes, **_on_device(others)}
    return Weight(encoding, experts, rows, layout.columns, arrays, _on_device(shared))


def dense_matrix(weight: Weight, inputs: int, expert: int = 0) -> mx.array:
    """`[rows, inputs]` in float32, with the input step folded in."""
    matrix = weight.decode(0, weight.rows, expert)
    if ORDER in weight.shared:
        matrix = matrix[:, mx.argsort(weight.shared[ORDER][expert])]  # padding sorts last
    matrix = matrix[:, :inputs]
    assert SHIFT not in weight.shared, "only a linear layer can have a shift"
    if FACTOR in weight.shared:
        matrix = matrix * weight.shared[FACTOR][expert].astype(mx.float32)
    return matrix


def _on_device(arrays: dict[str, HostArray]) -> dict[str, mx.array]:
    return {name: to_mlx(array) for name, array in arrays.items()}


def _stripes(run: Run) -> Iterator[Matrix]:
    step = round_up(max(_STRIPE_WEIGHTS // run.source.shape[-1], 1), run.source.row_block)
    for start in range(0, len(run.rows), step):
        rows = run.rows[start : start + step]
        if isinstance(rows, range):
            yield run.source.read(rows.start, rows.stop)
        else:
            yield run.source.selected(rows).read(0, len(rows))
