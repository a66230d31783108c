"""Reports as text."""

from collections.abc import Sequence

from mlxq.bench.machine import Report


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """The first column is aligned left, and the others right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    ]


def as_text(report: Report) -> str:
    body = {"kernels": _kernels}[report["kind"]](report)
    return "\n".join([*_machine(report), *body, ""])


def _machine(report: Report) -> list[str]:
    machine = report["machine"]
    threads = f", {machine['threads']} threads" if machine["threads"] else ""
    return [
        f"Machine: {machine['chip']}, {machine['memory_bytes'] / 2**30:.0f} GiB, {machine['os']}",
        "Versions: " + ", ".join(f"{name} {value}" for name, value in report["versions"].items()),
        f"Backend: {report['backend']}{threads}",
    ]


def _bandwidth(report: Report) -> str:
    return f"Memory bandwidth: {report['bandwidth_bytes_per_second'] / 1e9:.1f} GB/s"


def _kernels(report: Report) -> list[str]:
    rated = [result for result in report["kernels"] if "error" not in result]
    rows = [
        (
            result["scheme"],
            result["rows"],
            f"{result['bits_per_weight']:.2f}",
            f"{result['weights_per_second'] / 1e9:.2f}",
            f"{result['bytes_per_second'] / 1e9:.2f}",
            f"{result['ratio']:.2f}" if result["ratio"] else "-",
        )
        for result in sorted(rated, key=lambda result: result["rows"])
    ]
    return [
        f"Activations: {report['dtype']}",
        _bandwidth(report),
        "",
        *table(("Scheme", "Rows", "Bits", "G weights/s", "GB/s", "Ratio"), rows),
        *(f"{r['scheme']}: {r['error']}" for r in report["kernels"] if "error" in r),
    ]
