"""Weight files, as raw bytes."""

import json
import pickle

import numpy as np

from mlxq.checkpoint.pdparams import read_pdparams
from mlxq.checkpoint.safetensors import read_header
from mlxq.checkpoint.tensors import HOST_TYPES


def _read_all(tensors):
    for tensor in tensors.values():
        assert tensor.read().nbytes == tensor.nbytes
        if tensor.size and len(tensor.shape) == 2:
            assert len(tensor.read_rows(0, 1)) == 1


class Safetensors:
    """An input that begins like JSON is given its length, and some data."""

    words = (*HOST_TYPES, '"dtype"', '"shape"', '"data_offsets"', '"__metadata__"', "2147483647")

    def __init__(self, scratch):
        self._path = scratch / "model.safetensors"
        headers = [
            {
                "__metadata__": {"format": "pt"},
                "a": {"dtype": dtype, "shape": shape, "data_offsets": [0, 8]},
                "b": {"dtype": "I64", "shape": [], "data_offsets": [8, 16]},
            }
            for dtype, shape in (("F32", [2]), ("Q4", [2, 8]), ("BF16", [2, 1, 2]))
        ]
        texts = [json.dumps(header, separators=",:").encode() for header in headers]
        self.seeds = [*texts, self._framed(texts[0])]

    def __call__(self, data):
        self._path.write_bytes(self._framed(data) if data.startswith(b'{"') else data)
        _read_all(read_header(self._path).tensors)

    @staticmethod
    def _framed(text):
        return len(text).to_bytes(8, "little") + text + bytes(64)


class Pickle:
    words = ("builtins", "tuple", "_codecs", "encode", "latin1", "collections", "OrderedDict")

    def __init__(self, scratch):
        self._path = scratch / "model_state.pdparams"
        matrix = np.arange(200, 206, dtype=np.uint16).reshape(2, 3)
        layout = {"w": {"OriginShape": (2, 3), "slices": ["w@@.0", "w@@.1"]}}
        states = (
            {"a": matrix, "b": ("linear_0.w_0", np.asfortranarray(matrix, np.float32))},
            {"w@@.0": matrix[0], "w@@.1": matrix[1], "UnpackBigParamInfor@@": layout},
        )
        self.seeds = [pickle.dumps(state, protocol) for state in states for protocol in (2, 4, 5)]

    def __call__(self, data):
        self._path.write_bytes(data)
        _read_all(read_pdparams(self._path))
