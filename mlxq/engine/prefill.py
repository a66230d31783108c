"""Reading one prompt into a cache, a piece at a time.

Prompts are never read as a padded batch: padding leaks into the state of recurrent layers.
"""

import time

import mlx.core as mx
import mlx.nn as nn

from mlxq import upstream
from mlxq.engine.job import Job
from mlxq.engine.prefixes import Caches, Match, can_be_trimmed, keeps_every_token
from mlxq.runtime.caches import capacity, layers, quantizing
from mlxq.runtime.options import Options

# A shorter shared start is read again faster than a snapshot of it pays back.
_WORTH_A_SNAPSHOT = 32


class Prefill:
    def __init__(self, model: nn.Module, job: Job) -> None:
        self._model, self.job = model, job
        request = job.request
        job.started = time.perf_counter()
        # The last token is always run, even when a cache has it, because its logits are needed.
        self._last = len(request.prompt) - 1
        match = Match()
        if job.is_cacheable:
            match = job.prefixes.find(job.cache_owner, request.prompt[:-1])
        self.caches: Caches = match.caches or upstream.make_prompt_cache(model)
        self.position = job.cached_tokens = match.length
        self.logits: mx.array | None = None
        self._embeddings = request.embed() if request.embed else None
        self._snapshots: set[int] = set()
        if not can_be_trimmed(self.caches):
            self._snapshots.add(min(request.turn_end or self._last, self._last))
            if job.prefixes.is_shared and match.shared >= match.length + _WORTH_A_SNAPSHOT:
                self._snapshots.add(match.shared)  # two prompts part here, so more may
        elif job.prefixes.is_shared:
            self._snapshots.add(self._last)  # for requests that come while this one runs

    def advance(self, most: int) -> int:
        """Reads up to `most` tokens and says how many. After the last, `logits` is set."""
        start = self.position
        if start < self._last:
            stops = [start + most, self._last, *(at for at in self._snapshots if at > start)]
            self._read(min(stops))  # its logits are never evaluated, which saves the head's product
            mx.eval([cache.state for cache in self.caches])
            if self.position in self._snapshots:
                self.keep()
        if self.position == self._last:
            self.logits = self._read(self._last + 1)[:, -1]
            mx.eval(self.logits, [cache.state for cache in self.caches])
            read = self.position - self.job.cached_tokens
            self.job.prompt_tps = read / (time.perf_counter() - self.job.started)
        return self.position - start

    def keep(self) -> None:
        self.job.keep(self.job.request.prompt[: self.position], self.caches)

    @property
    def bytes_to_come(self) -> int:
        """What the rest of the prompt adds to the caches, judged by what they hold so far."""
        return sum(
            cache.nbytes * max(self._last - capacity(cache), 0) // capacity(cache)
            for cache in layers(self.caches)
            if keeps_every_token(cache) and cache.keys is not None
        )

    def _read(self, stop: int) -> mx.array:
        request, start, self.position = self.job.request, self.position, stop
        given = {}
        if self._embeddings is not None:
            given["input_embeddings"] = self._embeddings[None, start:stop]
        tokens = mx.array([request.prompt[start:stop]])
        return run_model(self._model, tokens, self.caches, request.options, **given)


def run_model(
    model: nn.Module, tokens: mx.array, caches: Caches, options: Options, **given: mx.array
) -> mx.array:
    with quantizing(model, caches, options):
        logits: mx.array = model(tokens, cache=caches, **given)
    return logits
