"""KV caches kept between requests, found again by the tokens that they hold."""

import copy
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq import upstream
from mlxq.arrays import HostArray
from mlxq.runtime.caches import CachesElsewhere, capacity, layers

Caches = list[Any]  # one for each layer
# The end of the last user turn, and the end of its reply.
_ENTRIES_OF_ONE_CHAT = 2
# A search reads every entry, and tiny ones would take long to fill a budget.
_MOST_ENTRIES = 256


@dataclass(frozen=True, eq=False)
class _Entry:
    owner: Hashable
    tokens: HostArray
    caches: Caches
    can_be_trimmed: bool
    nbytes: int


@dataclass(frozen=True)
class Match:
    """`caches` hold the first `length` tokens, and are the caller's to change.

    An entry had the first `shared` in common, which is more if its caches cannot be trimmed.
    """

    caches: Caches | None = None
    length: int = 0
    shared: int = 0


class PrefixCache:
    """Shared by many conversations within `budget` bytes, or without one, private to one."""

    def __init__(self, budget: int | None = None) -> None:
        self._budget = budget
        self._entries: list[_Entry] = []  # the least recently used first
        self._lock = threading.Lock()

    @property
    def is_shared(self) -> bool:
        return self._budget is not None

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(entry.nbytes for entry in self._entries)

    def find(self, owner: Hashable, tokens: Sequence[int]) -> Match:
        """The longest usable start of `tokens`. `owner` tells models and settings apart."""
        wanted = np.array(tokens, np.int32)
        with self._lock:
            best, length, most_shared = None, 0, 0
            for entry in self._entries:
                shared = shared_length(entry.tokens, wanted) if entry.owner == owner else 0
                most_shared = max(most_shared, shared)
                if shared > length and (entry.can_be_trimmed or shared == len(entry.tokens)):
                    best, length = entry, shared
            if best is None:
                return Match(shared=most_shared)
            self._entries.remove(best)
            # One conversation hands its only entry over, so that its KV cache is never held twice.
            if self.is_shared or not best.can_be_trimmed:
                self._entries.append(best)
        caches = fork(best.caches)
        if surplus := len(best.tokens) - length:
            for cache in layers(caches):
                cache.trim(surplus)
                # Or a short prompt would copy, and then keep, all the room of a long one.
                if cache.keys is not None and capacity(cache) > length + 2 * cache.step:
                    cache.keys, cache.values = cache.keys_and_values()
        return Match(caches, length, most_shared)

    def keep(self, owner: Hashable, tokens: Sequence[int], caches: Caches) -> None:
        nbytes = size_of(caches)
        if not tokens or (self._budget is not None and nbytes > self._budget):
            return
        caches = fork(caches)
        for cache in layers(caches):
            if isinstance(cache, upstream.ArraysCache):  # a slice would keep all of its parent
                cache.cache = [None if a is None else mx.contiguous(a) for a in cache.cache]
        mx.eval([cache.state for cache in caches])
        new = _Entry(owner, np.array(tokens, np.int32), caches, can_be_trimmed(caches), nbytes)
        with self._lock:
            if any(_covers(entry, new) for entry in self._entries):
                return
            self._entries = [entry for entry in self._entries if not _covers(new, entry)] + [new]
            if self._budget is None:
                del self._entries[: -1 if new.can_be_trimmed else -_ENTRIES_OF_ONE_CHAT]
                return
            del self._entries[:-_MOST_ENTRIES]
            while sum(entry.nbytes for entry in self._entries) > self._budget:
                del self._entries[0]

    def clear(self) -> None:
        with self._lock:
            self._entries = []


def shared_length(a: Sequence[int] | HostArray, b: Sequence[int] | HostArray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(np.not_equal(a[:length], b[:length]))
    return int(differences[0]) if differences.size else length


def fork(caches: Caches) -> Caches:
    """A copy that costs nothing until one of the two is written to."""
    return copy.deepcopy(caches)


def size_of(caches: Caches) -> int:
    return sum(cache.nbytes for cache in caches)


def keeps_every_token(cache: Any) -> bool:
    if isinstance(cache, CachesElsewhere):
        return can_be_trimmed(cache.kinds)
    # Not `is_trimmable`: sliding and chunked caches say so only until they have lost tokens.
    return type(cache) in (upstream.KVCache, upstream.QuantizedKVCache)


def can_be_trimmed(caches: Caches) -> bool:
    return all(map(keeps_every_token, layers(caches)))


def _covers(entry: _Entry, other: _Entry) -> bool:
    """Whether `entry` serves every prompt that `other` would."""
    return (
        entry.owner == other.owner
        and (entry.can_be_trimmed or len(entry.tokens) == len(other.tokens))
        and shared_length(entry.tokens, other.tokens) == len(other.tokens)
    )
