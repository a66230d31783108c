"""What every writer is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlxq.arrays import HostArray
from mlxq.checkpoint.folder import Checkpoint
from mlxq.checkpoint.tensors import Tensor
from mlxq.writers.settings import Settings

_STRIPE_WEIGHTS = 1 << 21


@dataclass(frozen=True)
class Job:
    source: Checkpoint
    source_name: str  # for provenance: a hub id or a folder's name, never a private path
    folder: Path  # exists, and already holds the source's support files
    output_name: str
    settings: Settings
    # Reports that this many more of the source's bytes are done.
    advance: Callable[[int], object]


def stripes(tensor: Tensor) -> Iterator[HostArray]:
    """All of `tensor` as matrices of whole rows, small enough for any machine."""
    if len(tensor.shape) < 2 or not tensor.size:
        yield tensor.read().reshape(1, -1)
        return
    rows, step = tensor.size // tensor.shape[-1], max(_STRIPE_WEIGHTS // tensor.shape[-1], 1)
    for start in range(0, rows, step):
        yield tensor.read_rows(start, min(start + step, rows))


def finite_floats(values: HostArray, tensor: Tensor) -> HostArray:
    wide = values.astype(np.float32)
    if not np.isfinite(wide).all():
        raise tensor.damaged("holds NaN or infinite values, which cannot be quantized")
    return wide
