"""A folder's tensors as (type, shape, bytes), for edits that work on any format."""

import json

from support.folders import write_container


def raw_tensors(folder):
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                first, last = (start + offset for offset in entry["data_offsets"])
                tensors[name] = (entry["dtype"], tuple(entry["shape"]), data[first:last])
    return tensors


def raw_header(tensors):
    header, start = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        offsets = [start, start := start + len(data)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    return header


def write_raw(path, tensors, header=None):
    data = b"".join(data for _, _, data in tensors.values())
    write_container(path, header or raw_header(tensors), data)
