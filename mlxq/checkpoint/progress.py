"""Telling the caller of `load` how far it has come."""

import io
import threading
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

# The stage, "download" or "load"; how much of it is done; and how much there is.
Progress = Callable[[str, int, int], object]


def download_bar(progress: Progress) -> Any:
    """A class for the hub's client to use as its progress bar. It draws nothing."""
    lock, furthest = threading.Lock(), 0

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            kwargs.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **kwargs)

        def display(self, *_: Any, **__: Any) -> None:
            pass

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            with lock:
                self.n += n or 0
                # Other bars count files, and the same bytes as they are received or written.
                if self.unit == "B" and self.n > furthest:
                    furthest = int(self.n)
                    progress("download", furthest, max(furthest, int(self.total or 0)))

    return Bar
