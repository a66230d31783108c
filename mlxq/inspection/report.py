"""The report of `mlxq.inspect`. Every key is always there; None means it is not known."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlxq.inspection.names import compact

# Raised when a field changes its meaning or goes away.
VERSION = 1

Report = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """One stored weight, with whatever scales go with it."""

    name: str
    encoding: str
    quantized: bool
    bits: float | None = None  # of a code
    parameters: int | None = None
    nbytes: int | None = None
    is_matrix: bool = True


def new_report(kind: str, source: str) -> Report:
    unknown = ("format", "format_title", "producer", "architecture", "loads", "problem", "tensors")
    totals = ("parameters", "bits_per_weight", "quantized_layers", "quantized_bits_per_weight")
    return {
        "version": VERSION,
        "kind": kind,
        "source": source,
        **dict.fromkeys((*unknown, *totals, "rules", "memory")),
        **{key: [] for key in ("layers", "decoded", "skipped", "ignored_files", "warnings")},
    }


def summary(entries: Sequence[Entry], is_whole_model: bool = True) -> Report:
    """The totals, and the map of layers by encoding: narrowest first, and vectors last."""
    groups: dict[tuple[str, bool], list[Entry]] = {}
    for entry in entries:
        groups.setdefault((entry.encoding, entry.is_matrix), []).append(entry)
    ordered = sorted(groups.values(), key=lambda group: _rank(group[0]))
    quantized = [entry for entry in entries if entry.quantized]
    whole = _sizes(entries if is_whole_model else [])
    return {
        "parameters": whole["parameters"],
        "bits_per_weight": whole["bits_per_weight"],
        "quantized_layers": len(quantized),
        "quantized_bits_per_weight": _sizes(quantized)["bits_per_weight"],
        "layers": [
            {
                "encoding": group[0].encoding,
                "bits": group[0].bits,
                "quantized": group[0].quantized,
                "matrices": group[0].is_matrix,
                "count": len(group),
                **_sizes(group),
                "names": compact(entry.name.removesuffix(".weight") for entry in group),
            }
            for group in ordered
        ],
    }


def skipped(reasons: Mapping[str, str], sizes: Mapping[str, int]) -> list[Report]:
    """From each tensor's reason to each reason's tensors."""
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(name)
    return [
        {
            "reason": reason,
            "count": len(names),
            "bytes": _total(map(sizes.get, names)),
            "names": compact(names),
        }
        for reason, names in groups.items()
    ]


def _rank(entry: Entry) -> tuple[bool, bool, float, float]:
    stored = 8 * (entry.nbytes or 0) / (entry.parameters or 1)
    return not entry.is_matrix, not entry.quantized, entry.bits or stored, stored


def _sizes(entries: Sequence[Entry]) -> Report:
    parameters = _total(entry.parameters for entry in entries)
    nbytes = _total(entry.nbytes for entry in entries)
    bits = 8 * nbytes / parameters if parameters and nbytes else None
    return {"parameters": parameters, "bytes": nbytes, "bits_per_weight": bits}


def _total(counts: Iterable[int | None]) -> int | None:
    listed = list(counts)
    return sum(filter(None, listed)) if listed and None not in listed else None
