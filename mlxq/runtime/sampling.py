"""Choosing the next token. Each generation has its own random key, so none disturbs another."""

import secrets
from collections.abc import Sequence

import mlx.core as mx

from mlxq import upstream
from mlxq.runtime.options import Options

# The penalties look at this many of the latest tokens.
PENALTY_WINDOW = 64
_COLDEST = 1e-5  # below this, dividing by the temperature could overflow


class Sampler:
    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        self._key = mx.random.key(seed)
        repetition = options.repetition_penalty
        self._penalties = upstream.make_logits_processors(
            repetition_penalty=None if repetition == 1 else repetition,
            repetition_context_size=PENALTY_WINDOW,
            presence_penalty=options.presence_penalty,
            presence_context_size=PENALTY_WINDOW,
            frequency_penalty=options.frequency_penalty,
            frequency_context_size=PENALTY_WINDOW,
        )
        self._recent = mx.array(list(prompt[-PENALTY_WINDOW:]), mx.uint32)

    def __call__(self, logits: mx.array) -> mx.array:
        """`[1, vocabulary]` logits -> `[1]` token, lazily."""
        logits = logits.astype(mx.float32)
        for penalty in self._penalties:
            logits = penalty(self._recent, logits)
        token = mx.argmax(logits, -1) if self._options.temp < _COLDEST else self._draw(logits)
        if self._penalties:
            self._recent = mx.concatenate([self._recent, token])[-PENALTY_WINDOW:]
        return token

    def _draw(self, logits: mx.array) -> mx.array:
        options = self._options
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        kept = logprobs
        if 0 < options.top_p < 1:
            kept = upstream.apply_top_p(kept, options.top_p)
        if options.min_p:
            kept = upstream.apply_min_p(kept, options.min_p)
        if 0 < options.top_k < logits.shape[-1]:
            kept = upstream.apply_top_k(kept, options.top_k)
        # Rounding must not let a tiny top_p remove the likeliest token too.
        kept = mx.where(
            mx.isfinite(kept.max()), kept, mx.where(logprobs == logprobs.max(), 0, kept)
        )
        self._key, key = mx.random.split(self._key)
        return mx.random.categorical(kept / options.temp, key=key)
