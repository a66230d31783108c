"""Batching and prefix reuse change nothing: the oracle is the bare model, one request at a time."""

import gc
import queue
import threading

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

import mlxq
from mlxq.backends import device
from mlxq.engine.batch import Batch
from mlxq.engine.engine import Engine
from mlxq.engine.prefixes import PrefixCache
from mlxq.engine.request import Request
from mlxq.errors import GenerationError, InsufficientMemoryError
from mlxq.runtime.options import Options
from support.folders import model_of
from support.server import PATIENCE
from test_architectures import STORED, Case

TOLERANCE = 2e-4
# mlx-lm has no batch form of a chunked cache.
TAKE_TURNS = {"llama4_text"}
CHECKPOINTS = ["gptq-act-order", "exl3-olmo-hybrid", "autoround-step3p5"]


def request(prompt, count, **fields):
    options = Options(max_tokens=count, **fields.pop("options", {}))
    return Request(prompt=prompt, options=options, logprobs=3, **fields)


def tokens(length, seed=0):
    return np.random.default_rng(seed).integers(3, 60, length).tolist()


def run(engine, requests, prefixes=None):
    """Each one's deltas, or its error. The engine is held until it has them all."""
    submitted, inboxes = threading.Event(), [queue.SimpleQueue() for _ in requests]
    prefixes = prefixes or PrefixCache(0)
    jobs = [
        engine.submit(each, lambda event, box=box: (submitted.wait(), box.put(event)), prefixes)
        for each, box in zip(requests, inboxes, strict=True)
    ]
    submitted.set()
    assert all(job.released.wait(PATIENCE) for job in jobs)
    return [[box.get() for _ in range(box.qsize())] for box in inboxes]


def assert_as_alone(model, asked, deltas):
    assert len(deltas) == asked.options.max_tokens, deltas[-1]
    caches, fed = make_prompt_cache(model), asked.prompt[-1]
    if asked.prompt[:-1]:
        model(mx.array([asked.prompt[:-1]]), cache=caches)
    for delta in deltas:
        logits = np.array(model(mx.array([[fed]]), cache=caches)[0, -1], np.float64)
        expected = logits - np.logaddexp.reduce(logits)
        ids, values = zip(*delta.logprobs.likeliest, strict=True)
        assert np.abs(values - expected[list(ids)]).max() < TOLERANCE
        assert np.abs(values - np.sort(expected)[:-4:-1]).max() < TOLERANCE
        fed = delta.logprobs.token
        assert fed == ids[0]


def endless(folder):
    model, tokenizer = mlxq.load(folder, "float32")
    tokenizer.eos_token_ids = []
    return model, tokenizer


@pytest.fixture
def widths(monkeypatch):
    """The number of rows in each step."""
    seen, logits = [], Batch.logits
    monkeypatch.setattr(
        Batch, "logits", lambda self, model: seen.append(len(self.choices)) or logits(self, model)
    )
    return seen


def check_unequal_requests(folder, widths, shapes, looks_ahead=False):
    model, tokenizer = endless(folder)
    engine = Engine(model, tokenizer, concurrency=3)  # so that some join a running batch
    engine.looks_ahead |= looks_ahead
    requests = [request(tokens(length, seed), n) for seed, (length, n) in enumerate(shapes)]
    for asked, deltas in zip(requests, run(engine, requests), strict=True):
        assert_as_alone(model, asked, deltas)
    return max(widths)


@pytest.mark.parametrize("name", sorted({path.stem for path in STORED.iterdir()}))
def test_every_architecture_gives_in_a_batch_what_it_gives_alone(name, tmp_path, widths):
    Case(name, tmp_path).save()
    widest = check_unequal_requests(tmp_path, widths, [(1, 11), (13, 3), (5, 7), (9, 4)])
    assert widest == (1 if name in TAKE_TURNS else 3)


@pytest.mark.parametrize("looks_ahead", [False, True])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_packed_checkpoints_give_in_a_batch_what_they_give_alone(name, looks_ahead, widths):
    shapes = [(2, 20), (70, 4), (17, 9), (150, 6), (33, 1), (40, 5)]
    assert check_unequal_requests(model_of(name), widths, shapes, looks_ahead) == 3


@pytest.mark.parametrize("looks_ahead", [False, True])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_reused_prefix_changes_nothing(name, looks_ahead):
    model, tokenizer = endless(model_of(name))
    engine, prefixes, start = Engine(model, tokenizer), PrefixCache(1 << 30), tokens(60)
    engine.looks_ahead |= looks_ahead

    def cached(prompt):
        asked = request(prompt, 5)
        deltas, _ = run(engine, [asked, request([7] * 70, 9)], prefixes)  # in a batch
        assert_as_alone(model, asked, deltas)
        return deltas[0].cached_tokens, [delta.logprobs.token for delta in deltas]

    count, reply = cached([*start, 61, 62])
    assert count == 0
    assert cached([*start, 61, 62])[0] == 61  # all but the token whose logits are needed
    assert cached([*start, 61, 62, *reply, 9, 9])[0] == 62 + 4
    # A cache that cannot be trimmed learns where prompts part, and serves the next from there.
    assert cached([*start, 63, 64])[0] == (60 if name == "gptq-act-order" else 0)
    assert cached([*start, 65, 66])[0] == 60


@pytest.fixture(scope="module")
def pair():
    return endless(model_of("gptq-act-order"))


def test_a_reply_that_is_stopped_a_step_behind_leaves_a_true_cache(pair):
    engine, prefixes, prompt = Engine(*pair), PrefixCache(), tokens(20)
    engine.looks_ahead = True
    (whole,) = run(engine, [request(prompt, 12)])
    stop = "".join(delta.text for delta in whole[:6])
    (cut,) = run(engine, [request(prompt, 12, options={"stop": stop})], prefixes)
    assert cut[-1].finish_reason == "stop" and 1 < len(cut) < 12
    longer = request([*prompt, *(delta.logprobs.token for delta in cut), 5, 6], 3)
    (deltas,) = run(engine, [longer], prefixes)
    assert deltas[0].cached_tokens == 20 + len(cut)
    assert_as_alone(pair[0], longer, deltas)


def test_the_least_recently_used_prefix_leaves_the_budget(pair):
    engine, measure = Engine(*pair), PrefixCache(1 << 30)
    run(engine, [request([3] * 9, 1)], measure)
    prefixes = PrefixCache(budget := int(2.5 * measure.nbytes))

    def cached(token):
        return run(engine, [request([token] * 9, 1)], prefixes)[0][0].cached_tokens

    assert [cached(token) for token in (3, 4, 3, 5, 3, 4)] == [0, 0, 8, 0, 8, 0]
    assert 0 < prefixes.nbytes <= budget


def test_a_failure_ends_only_its_own_request(pair, monkeypatch):
    logits = Batch.logits

    def poisoned(batch, model):
        is_bad = mx.array([choice.job.request is bad for choice in batch.choices])
        return mx.where(is_bad[:, None], mx.nan, logits(batch, model))

    monkeypatch.setattr(Batch, "logits", poisoned)
    bad = request(tokens(4), 6)
    good = request(tokens(9), 6)
    raising = request(tokens(4), 6, embed=lambda: 1 / 0)
    before, raised, nan, after = run(Engine(*pair), [good, raising, bad, good])
    assert [type(event) for event in raised + nan[1:]] == [ZeroDivisionError, GenerationError]
    assert_as_alone(pair[0], good, before)
    assert_as_alone(pair[0], good, after)


def test_short_replies_are_not_padded_to_a_long_one(pair, widths):
    run(Engine(*pair), [request(tokens(1200), 30)] + [request([5], 30)] * 6)
    assert max(widths) == 4  # 3 x 1,200 tokens of padding are allowed, and 4 x 1,200 are not


def test_a_quantized_cache_runs_beside_plain_ones(pair):
    quantized = request(tokens(30), 6, options={"kv_bits": 8, "kv_group_size": 32})
    plain = request(tokens(9), 6)
    rounded, exact = run(Engine(*pair), [quantized, plain])
    assert_as_alone(pair[0], plain, exact)
    alone = mlxq.stream_generate(*pair, quantized.prompt, 6, kv_bits=8, kv_group_size=32)
    assert [delta.logprobs.token for delta in rounded] == [chunk.token for chunk in alone]


def engine_with_room(pair, monkeypatch, count):
    """On a machine that holds the KV cache of `count` tokens."""
    args = pair[0].args
    width = args.hidden_size // args.num_attention_heads * args.num_key_value_heads
    gc.collect()
    room = mx.get_active_memory() + count * args.num_hidden_layers * 2 * width * 4
    monkeypatch.setattr(device, "gpu_working_set", lambda: None)
    monkeypatch.setattr(device, "host_memory", lambda: room)
    return Engine(*pair)


def test_a_prompt_whose_cache_cannot_fit_is_refused_before_it_grows(pair, monkeypatch):
    engine = engine_with_room(pair, monkeypatch, 1200)
    ((error,),) = run(engine, [request(tokens(2000), 2)])
    assert isinstance(error, InsufficientMemoryError) and "shorter prompt" in str(error)
    assert run(engine, [request(tokens(20), 2)])[0][-1].finish_reason == "length"


def test_choices_wait_for_the_memory_that_their_caches_need(pair, monkeypatch, widths):
    engine = engine_with_room(pair, monkeypatch, 8000)
    (deltas,) = run(engine, [request(tokens(1000), 3, choices=16)])
    assert [delta.finish_reason for delta in deltas].count("length") == 16
    assert 1 < max(widths) < 8


@pytest.mark.parametrize("options", [{}, {"kv_bits": 8, "kv_group_size": 32}])
def test_a_short_shared_start_does_not_cost_what_its_long_prompt_did(pair, monkeypatch, options):
    engine, prefixes = engine_with_room(pair, monkeypatch, 8000), PrefixCache(1 << 30)

    def cached(rest):
        asked = request([3] * 5 + rest, 2, options=options)
        return run(engine, [asked], prefixes)[0][-1].cached_tokens

    cached([4] * 1500)
    long = prefixes.nbytes
    assert cached([5]) == 5 and prefixes.nbytes < 1.3 * long
    assert cached([6] * 1500) == 5 and prefixes.nbytes > 2 * long


def test_a_panic_does_not_end_the_engines_thread(pair):
    def panic():
        raise BaseException("panicked")

    (error,), after = run(Engine(*pair), [request([5], 1, embed=panic), request([5], 1)])
    assert "panicked" in str(error) and after[0].finish_reason == "length"
