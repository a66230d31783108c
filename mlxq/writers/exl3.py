"""EXL3 as ExLlamaV3 1.6.5 lays it out, with the mul1 codebook and without calibration."""

from typing import Any

import numpy as np

from mlxq.arrays import BFLOAT16, HostArray
from mlxq.checkpoint.tensors import Tensor
from mlxq.errors import UnsupportedError
from mlxq.writers.base import Job, finite_floats, stripes
from mlxq.writers.exl3_encoder import MUL1, Encoder, Matrix
from mlxq.writers.exl3_layout import ATTACHED, Projection, plan
from mlxq.writers.output import write_json
from mlxq.writers.shards import ShardWriter

_DEFAULT_BITS, _DEFAULT_HEAD_BITS = 4, 6
_HALF = np.dtype(np.float16)


def write(job: Job) -> None:
    bits = job.settings.bits or _DEFAULT_BITS
    head_bits = job.settings.head_bits or _DEFAULT_HEAD_BITS
    layout = plan(job.source)
    output = _Output(job)
    for name, tensors in layout.copies.items():
        parts = [_copy(tensor) for tensor in tensors]
        output.add(name, parts[0] if len(parts) == 1 else np.concatenate(parts))
        # A tied embedding counts towards the progress later, when it becomes the head.
        job.advance(sum(t.nbytes for t in tensors if t is not layout.head.runs[0].linear.weight))
    for linear in layout.halves:
        for leaf, tensor in (("weight", linear.weight), ("bias", linear.bias)):
            if tensor:
                values = _halves(finite_floats(tensor.read(), tensor), tensor.name)
                output.add(f"{linear.module}.{leaf}", values)
        job.advance(linear.nbytes)
    for block in layout.blocks:
        output.quantize(block, bits)
    output.quantize(layout.head, head_bits)
    output.close(bits, head_bits)


class _Output:
    def __init__(self, job: Job) -> None:
        self._job, self._encoder, self._shards = job, Encoder(), ShardWriter(job.folder)
        self._storage: dict[str, dict[str, Any]] = {}

    def add(self, name: str, values: HostArray) -> None:
        self._shards.add(name, values)
        module, _, leaf = name.rpartition(".")
        # ExLlamaV3 lists only the text model's leaf modules.
        listed = leaf in ("weight", "suh") or module in self._storage
        if listed and not ATTACHED.search(name) and not module.endswith(("conv1d", ".None")):
            self._storage.setdefault(module, {"stored_tensors": {}})["stored_tensors"][name] = {
                "shape": values.shape,
                "n_bytes": values.nbytes,
                "dtype": f"torch.{values.dtype.name}",
            }

    def quantize(self, projection: Projection, bits: float) -> None:
        module, remaining = projection.module, projection.source_bytes

        def advance(share: float) -> None:
            nonlocal remaining
            count = int(share * projection.source_bytes)
            remaining -= count
            self._job.advance(count)

        matrix = Matrix(module, projection.outputs, projection.inputs, projection.rows)
        encoded = self._encoder.encode(matrix, bits, advance)
        self.add(f"{module}.suh", encoded.suh)
        self.add(f"{module}.svh", encoded.svh)
        self.add(f"{module}.mul1", np.array(MUL1, np.uint32).view(np.int32))
        if (bias := projection.bias()) is not None:
            padded = np.pad(bias, (0, encoded.svh.size - bias.size))
            self.add(f"{module}.bias", _halves(padded, f"{module}.bias"))
        self.add(f"{module}.trellis", encoded.trellis)
        self._storage[module] |= {
            "quant_format": "exl3",
            "bits_per_weight": int(bits) if bits == int(bits) else bits,
            "mul1_multiplier": MUL1,
        }
        self._job.advance(remaining)

    def close(self, bits: float, head_bits: int) -> None:
        self._shards.close()
        label = {
            "quant_method": "exl3",
            "version": "1.6.5",
            "bits": float(bits),
            "head_bits": head_bits,
            "out_scales": "always",
            "codebook": "mul1",
        }
        changes = {"tie_word_embeddings": False, "quantization_config": label}
        folder = self._job.folder
        write_json(folder / "config.json", self._job.source.config | changes)
        write_json(folder / "quantization_config.json", label | {"tensor_storage": self._storage})


def _halves(values: HostArray, name: str) -> HostArray:
    if not _fits_half(values):
        raise UnsupportedError(
            f"{name} has values too large for float16, which EXL3 stores it in. "
            "Choose another format."
        )
    return values.astype(_HALF)


def _fits_half(values: HostArray) -> bool:
    return bool(np.abs(values).max(initial=0) <= np.finfo(_HALF).max)


def _copy(tensor: Tensor) -> HostArray:
    """Norms, embeddings and convolutions have 16 bits in EXL3. The rest keeps its type."""
    if tensor.dtype not in ("F32", "F64") or not tensor.name.endswith((".weight", ".bias")):
        return tensor.read()
    dtype = _HALF if all(map(_fits_half, stripes(tensor))) else BFLOAT16
    return np.concatenate([part.astype(dtype) for part in stripes(tensor)]).reshape(tensor.shape)
