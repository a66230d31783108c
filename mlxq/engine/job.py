"""A request on its way through the engine."""

import threading
import time
from collections.abc import Hashable

from mlxq.engine import worker
from mlxq.engine.prefixes import Caches, PrefixCache
from mlxq.engine.request import Deliver, Request


class Job:
    """Its submitter may `cancel` and `wait`, from any thread. The rest is the engine's."""

    def __init__(
        self, request: Request, deliver: Deliver, prefixes: PrefixCache, model: Hashable
    ) -> None:
        self.request, self.deliver, self.prefixes = request, deliver, prefixes
        options = request.options
        self.cache_owner = (model, options.kv_bits, options.kv_bits and options.kv_group_size)
        self.cancelled = False
        self.failed = False
        self.released = threading.Event()
        self.started = time.perf_counter()
        self.cached_tokens = 0
        self.prompt_tps = 0.0

    def cancel(self) -> None:
        """Stops it at the next step. What it has computed goes to the prefix cache."""
        self.cancelled = True

    def wait(self) -> None:
        """Returns once the engine holds no memory for it."""
        worker.wait_for(self.released)

    @property
    def is_wanted(self) -> bool:
        return not (self.cancelled or self.failed)

    @property
    def is_cacheable(self) -> bool:
        # Every image has the same tokens, so they do not say what a cache holds.
        return self.request.embed is None and not self.failed

    def keep(self, tokens: list[int], caches: Caches) -> None:
        if self.is_cacheable:
            self.prefixes.keep(self.cache_owner, tokens, caches)
