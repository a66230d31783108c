"""How long a chain of products takes."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

Clock = Callable[[], float]
Step = Callable[[mx.array], mx.array]

# Long enough to hide the wait for a result, which a model pays only once a token.
_ROUND_SECONDS = 0.02
_LONGEST_CHAIN = 64


@dataclass(frozen=True)
class Timer:
    """Spends about `budget` seconds on each measurement."""

    budget: float = 0.5
    clock: Clock = time.perf_counter

    def once(self, make: Callable[[], object]) -> float:
        start = self.clock()
        mx.eval(make())
        return self.clock() - start

    def repeated(self, make: Callable[[], object]) -> list[float]:
        times = [self.once(make)]
        while sum(times) < self.budget:
            times.append(self.once(make))
        return times

    def per_step(self, steps: Sequence[Step], x: mx.array) -> float:
        """Takes `steps` in turn. Each feeds the next, as in a model, so none can overlap."""
        turns = itertools.cycle(steps)

        def chain(length: int) -> mx.array:
            y = x
            for step in itertools.islice(turns, length):
                y = step(y)
            return y

        mx.eval(chain(1))  # compiles
        length = min(int(_ROUND_SECONDS / self.once(lambda: chain(1))) + 1, _LONGEST_CHAIN)
        return statistics.median(self.repeated(lambda: chain(length))) / length
