"""Replies that advance together, in mlx-lm's left-padded batch caches."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from mlxq import upstream
from mlxq.engine.choice import Choice
from mlxq.engine.prefill import run_model
from mlxq.engine.prefixes import Caches, fork, size_of

# Every row is padded to the longest. Beyond this many tokens, padding may not outweigh the rest.
_FREE_PADDING = 4096
# Rounding to 16 bits stays well below this, and a misplaced position or mask goes well above.
_PROBE_TOLERANCE = 0.1
# No count of heads, so that a mask on the wrong axis cannot happen to broadcast.
_PROBE_ROWS = 11


class Batch:
    """A reply that is alone keeps its plain caches, which need no mask and no copy."""

    def __init__(self, choice: Choice, caches: Caches) -> None:
        self.choices, self.caches = [choice], caches

    def suits(self, choice: Choice) -> bool:
        members = [*self.choices, choice]
        if any(member.job.request.options.kv_bits for member in members):
            return False  # mlx-lm has no batch form of a quantized cache
        lengths = [member.length for member in members]
        return len(lengths) * max(lengths) - sum(lengths) <= max(sum(lengths), _FREE_PADDING)

    def growth(self, caches: Caches) -> int:
        """The bytes that another row would add, with the padding that it needs or causes."""
        held, rows = size_of(self.caches), len(self.choices)
        return (rows + 1) * max(held // rows, size_of(caches)) - held

    def add(self, choice: Choice, caches: Caches) -> None:
        self.choices.append(choice)
        if len(self.choices) == 2:
            self.caches = _merged([self.caches, caches])
        else:
            for ours, theirs in zip(self.caches, _merged([caches]), strict=True):
                ours.extend(theirs)

    def caches_of(self, choice: Choice) -> Caches:
        if len(self.choices) == 1:
            return self.caches
        return [cache.extract(self.choices.index(choice)) for cache in self.caches]

    def retain(self, kept: list[Choice]) -> None:
        if len(kept) <= 1:
            self.caches = self.caches_of(kept[0]) if kept else []
        else:
            for cache in self.caches:
                cache.filter([self.choices.index(choice) for choice in kept])
        self.choices = kept

    def logits(self, model: nn.Module) -> mx.array:
        """`[choices, vocabulary]`, lazily, for the token after each one's latest."""
        tokens = mx.stack([choice.latest for choice in self.choices])
        return run_model(model, tokens, self.caches, self.choices[0].job.request.options)[:, -1]


def batches_faithfully(model: nn.Module) -> bool:
    """Whether two prompts of unequal length give, together, what each gives alone.

    Some architectures have a cache with no batch form, or take one position for all rows.
    """
    try:
        rows = [upstream.make_prompt_cache(model) for _ in range(2)]
        for caches, length in zip(rows, (2, 13), strict=True):
            model(mx.arange(20, 20 + length)[None], cache=caches)
        token = mx.array([[40]])
        alone = mx.concatenate([model(token, cache=fork(caches)) for caches in rows])
        merged = _merged([rows[index % 2] for index in range(_PROBE_ROWS)])
        together = model(mx.repeat(token, _PROBE_ROWS, axis=0), cache=merged)[:2]
        mx.eval([cache.extract(0).state for cache in merged])
        alone, together = alone.astype(mx.float32), together.astype(mx.float32)
        errors = mx.linalg.norm(together - alone, axis=-1) / mx.linalg.norm(alone, axis=-1)
        return float(errors.max()) < _PROBE_TOLERANCE
    except Exception:  # whatever the architecture trips over, it still runs one row at a time
        return False


def _merged(rows: Sequence[Caches]) -> Caches:
    return [layer[0].merge(list(layer)) for layer in zip(*rows, strict=True)]
