"""What a reader of a report needs to know about the machine. It names no user and no host."""

import contextlib
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from mlxq.backends import device
from mlxq.backends.cpu.native import thread_count
from mlxq.backends.metal.kernels import sources_digest

# Raised when a field of a report changes its meaning or goes away.
REPORT_VERSION = 1

Report = dict[str, Any]


def new_report(kind: str, backend_name: str | None) -> Report:
    mac_version = platform.mac_ver()[0]
    return {
        "version": REPORT_VERSION,
        "kind": kind,
        "machine": {
            "chip": device.chip() if device.has_metal() else _processor(),
            "os": f"macOS {mac_version}" if mac_version else platform.platform(),
            "cores": device.usable_cores(),
            "threads": thread_count() if backend_name == "cpu" else None,
            "memory_bytes": device.host_memory(),
            "gpu_working_set_bytes": device.gpu_working_set(),
        },
        "versions": {
            **{name: metadata.version(name) for name in ("mlxq", "mlx", "mlx-lm")},
            "python": platform.python_version(),
            "metal_kernels": sources_digest()[:12],
        },
        "backend": backend_name,
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
