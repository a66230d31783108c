"""The EXL3 writer's error, as the RMS of the error over the RMS of the weights.

    python benchmarks/exl3_weight_error.py search
    python benchmarks/exl3_weight_error.py model HuggingFaceTB/SmolLM2-135M-Instruct EXL3_FOLDER

The decoder and the full search here follow the format's definition and share no code with mlxq's,
so the writer's tests use them as references.
"""

import time
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

from mlxq.arrays import HostArray
from mlxq.checkpoint.folder import open_checkpoint
from mlxq.checkpoint.hub import locate
from mlxq.writers.exl3_encoder import TUNING, Encoder
from mlxq.writers.exl3_layout import plan
from mlxq.writers.jq4 import quantize_q4

_HASHES = np.arange(65536, dtype=np.uint32) * np.uint32(0x83DCD12D)
_BYTE_SUMS = _HASHES.view(np.uint8).reshape(-1, 4).sum(axis=1)
CODEBOOK = ((1024 + _BYTE_SUMS) * 887 / 2**17 - 1329 / 128).astype(np.float16).astype(np.float32)
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)])


def decode_tiles(words: HostArray) -> HostArray:
    """int16 `[..., n]` -> `[..., 256]` values, by position."""
    n = words.shape[-1]
    ring = words.view(np.uint16)[..., np.arange(n) ^ 1].astype(np.uint32)
    word, bit = np.divmod(np.arange(1, 257) * n // 16 - 16, 16)
    pairs = ring[..., word % n] << 16 | ring[..., (word + 1) % n]
    values: HostArray = CODEBOOK[pairs >> (16 - bit).astype(np.uint32) & 0xFFFF]
    return values


def decode(trellis: HostArray, suh: HostArray, svh: HostArray) -> HostArray:
    """The padded weights, `[outputs, inputs]`."""
    p = np.arange(256)
    rows = 2 * (p >> 3 & 3) + (p & 1) + 8 * (p >> 1 & 1)
    columns = (p >> 5) + 8 * (p >> 2 & 1)
    tiles = decode_tiles(trellis)[..., np.argsort(16 * rows + columns)]
    inner = tiles.reshape(*trellis.shape[:2], 16, 16).swapaxes(1, 2)
    mixed = (inner.reshape(-1, 128) @ HADAMARD.astype(np.float64)).reshape(-1, 128, svh.size)
    mixed = (HADAMARD / 128 @ mixed).reshape(suh.size, svh.size)
    weights: HostArray = (suh[:, None] * mixed * svh).T
    return weights


def full_search(tile: HostArray, bits: float) -> float:
    """The squared error of ExLlamaV3's two Viterbi passes over all states."""
    steps = np.diff(np.arange(257) * int(16 * bits) // 16).tolist()
    wrap = _viterbi(np.roll(tile, 128), steps, None)[1][128]
    return _viterbi(tile, steps, wrap)[0]


def _viterbi(tile: HostArray, steps: list[int], end: int | None) -> tuple[float, list[int]]:
    """The best path from node `end` to itself, or any: its cost, and its node before each step."""
    costs = [np.zeros(65536 >> steps[0], np.float32)]
    if end is not None:
        costs[0][np.arange(costs[0].size) != end] = np.inf
    following = steps[1:] + steps[:1]
    for value, step, then in zip(tile, steps, following, strict=True):
        by_state = np.square(CODEBOOK - value) + np.repeat(costs[-1], 1 << step)
        costs.append(by_state.reshape(1 << then, -1).min(axis=0))
    nodes = [int(costs[-1].argmin()) if end is None else end]
    for p in reversed(range(256)):
        states = np.arange(nodes[0], 65536, 65536 >> following[p])
        by_state = np.square(CODEBOOK[states] - tile[p]) + costs[p][states >> steps[p]]
        nodes.insert(0, int(states[by_state.argmin()]) >> steps[p])
    return float(costs[-1][nodes[-1]]), nodes


def _jq4(weights: HostArray) -> HostArray:
    packed, scales = quantize_q4(weights.reshape(-1, 32))
    codes = np.concatenate([packed & 15, packed >> 4], axis=1).astype(np.float32)
    restored: HostArray = ((codes - 8) * scales).reshape(weights.shape)
    return restored


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--tiles", default=32, show_default=True)
def search(tiles: int) -> None:
    """The pruned search beside the full one, on Gaussian tiles."""
    encoder = Encoder()
    sample = np.random.default_rng(0).standard_normal((tiles, 256), np.float32)
    energy = np.square(sample).sum()
    print("bits   pruned     full  ratio  CPU ns/weight")
    for bits, (gain, _) in TUNING.items():
        encoder.search(sample[:1], bits)  # builds the rate's tables
        start = time.process_time()
        words, _ = encoder.search(sample, bits, gain)
        nanoseconds = (time.process_time() - start) * 1e9 / sample.size
        pruned = np.sqrt(np.square(decode_tiles(words) / gain - sample).sum() / energy)
        full = min(  # the full search may do best at a higher gain
            np.sqrt(sum(full_search(tile * each, bits) for tile in sample) / energy) / each
            for each in (gain, 1.05 * gain)
        )
        print(f"{bits:4} {pruned:8.5f} {full:8.5f} {pruned / full:6.3f} {nanoseconds:14.0f}")


@main.command()
@click.argument("source")
@click.argument("written", type=click.Path(exists=True, path_type=Path))
def model(source: str, written: Path) -> None:
    """WRITTEN, which is SOURCE as EXL3, beside JQ4. JQ4 leaves the head as it is."""
    layout, tensors = plan(open_checkpoint(locate(source, None))), open_checkpoint(written).tensors
    sums: dict[str, HostArray] = defaultdict(lambda: np.zeros(3))
    for layer in (*layout.blocks, layout.head):
        weights = layer.rows(0, layer.outputs)
        parts = (tensors[f"{layer.module}.{leaf}"].read() for leaf in ("trellis", "suh", "svh"))
        exl3 = decode(*parts)[: layer.outputs, : layer.inputs]
        is_block = layer is not layout.head
        jq4 = _jq4(weights) if is_block and layer.inputs % 32 == 0 else weights
        squares = [np.square(each).sum() for each in (exl3 - weights, jq4 - weights, weights)]
        for kind in ["all blocks"] * is_block + [layer.module.rpartition(".")[2]]:
            sums[kind] += squares
    print(f"{'':12}   EXL3    JQ4")
    for kind, total in sums.items():
        errors = np.sqrt(total[:2] / total[2])
        print(f"{kind:12} {errors[0]:.4f} {errors[1]:.4f}")


if __name__ == "__main__":
    main()
