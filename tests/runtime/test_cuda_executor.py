from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import torch

from support.gpu import DEVICE, TOLERANCE, as_asked, on_device, relative_error
from support.plain_ops import plain_logits
from support.specs import BASE, random_weights
from trtkit.errors import TrtkitError
from trtkit.model.kv_format import AUTO_KV
from trtkit.model.limits import Limits
from trtkit.runtime.engine import Engine
from trtkit.runtime.executors.cuda import CudaExecutor
from trtkit.runtime.executors.cuda_sampling import CudaSampler
from trtkit.runtime.executors.torch_reduction import reduce_tensor
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.sampling import logprobs_of, reduce_logits, sample
from trtkit.runtime.speculative.draft_model import DraftModel
from trtkit.runtime.speculative.planner import Speculator
from trtkit.runtime.step import PENDING, Chunk, SamplingMetadata, Scoring

SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 0.3},
    {"top_k": 1},
    {"top_k": 40, "temperature": 5},
    {"top_k": 10**6},
    {"top_p": 0.9},
    {"top_p": 1e-9},
    {"min_p": 0.05},
    {"min_p": 1},
    {"top_k": 50, "top_p": 0.8, "min_p": 0.01, "temperature": 1.5},
    {"temperature": 0, "repetition_penalty": 1.5, "logprobs": 3},
    {"presence_penalty": 1.5, "frequency_penalty": 0.7, "logprobs": 0},
    {"temperature": 0, "logit_bias": {7: 100, 8: 99}, "logprobs": 1},
    {"logit_bias": {7: 100, 8: 50}, "min_tokens": 7, "stop_token_ids": [7], "repetition_penalty": 2},
    {"logit_bias": {7: 100, 8: 50}, "min_tokens": 6, "stop_token_ids": [7]},
]


def sample_on_device(logits, samples, last_sampled=None):
    last_sampled = torch.tensor(last_sampled or [0] * len(samples), dtype=torch.int32, device=DEVICE)
    collect = CudaSampler(last_sampled, logits.shape[1]).start(
        torch.tensor(logits, device=DEVICE), samples, range(len(samples))
    )
    kept = last_sampled.tolist()  # which also waits for the device
    output = collect()
    assert output.tokens == kept
    return output


@pytest.mark.parametrize("vocab", [203, 40_001])
@pytest.mark.parametrize("ties", [False, True])
def test_samples_agree_with_the_cpu(vocab, ties):
    rng = np.random.default_rng(vocab)
    logits = 4 * rng.standard_normal((2 * len(SETTINGS), vocab), np.float32)
    if ties:
        logits = logits.round()
    samples = [
        SamplingMetadata(
            SamplingParams(**settings), rng.random(), np.argsort(-row)[rng.integers(4, size=9)].tolist(), 3
        )
        for settings, row in zip(2 * SETTINGS, logits, strict=True)
    ]
    for sampling, share in zip(samples[len(SETTINGS) :], cycle([0.5, 0.02])):
        sampling.allowed = rng.random(vocab) < share
        sampling.allowed[rng.integers(vocab)] = True
    pending = [replace(sampling, history=[*sampling.history[:-1], PENDING]) for sampling in samples]
    output = sample_on_device(logits, pending, last_sampled=[sampling.history[-1] for sampling in samples])

    assert output.tokens == [sample(row, sampling) for row, sampling in zip(logits, samples, strict=True)]
    assert all(
        sampling.allowed is None or sampling.allowed[token]
        for sampling, token in zip(samples, output.tokens, strict=True)
    )
    assert list(output.logprobs) == [
        index for index, sampling in enumerate(samples) if sampling.params.logprobs is not None
    ]
    for index, logprobs in output.logprobs.items():
        expected = logprobs_of(logits[index], output.tokens[index], samples[index].params.logprobs)
        assert [logprobs.chosen, *logprobs.top.values()] == pytest.approx(
            [expected.chosen, *expected.top.values()], abs=1e-4
        )
        assert ties or list(logprobs.top) == list(expected.top)


@pytest.mark.parametrize("settings", [{"top_k": 5}, {"top_p": 0.7}])
def test_filters_where_the_likeliest_tokens_share_a_lane(settings):
    logits = np.random.default_rng(0).standard_normal((8, 50_000), np.float32)
    logits[:, 5::16384] = [14, 13.5, 14.2, 13]
    logits[:, 9::16384] = [13.8, 12, 14.1, 12.5]
    samples = [SamplingMetadata(SamplingParams(**settings), uniform, [], 0) for uniform in np.linspace(0.03, 0.97, 8)]
    assert sample_on_device(logits, samples).tokens == [
        sample(row, sampling) for row, sampling in zip(logits, samples, strict=True)
    ]


def test_penalties_follow_requests_between_steps_and_slots():
    rng, params = np.random.default_rng(0), SamplingParams(temperature=0, repetition_penalty=1.3, frequency_penalty=0.4)
    sampler = CudaSampler(last_sampled := torch.zeros(3, dtype=torch.int32, device=DEVICE), 8)
    samples, slots = [SamplingMetadata(params, 0.0, [token, 7], 2) for token in range(2)], [0, 1]
    for step in range(40):
        moves = step % 5 == 4
        if moves:
            slots = rng.permutation(3)[:2].tolist()
        if step % 7 == 6:  # a broken step is sampled again
            del samples[0].history[-1]
        elif step % 11 == 10:  # draft tokens are accepted
            samples[0].history.extend([3, 3])
        logits = 1 + rng.standard_normal((2, 8), np.float32)
        expected = [sample(row, sampling) for row, sampling in zip(logits, samples, strict=True)]
        last = samples[1].history[-1]
        if step and not moves:
            samples[1].history[-1] = PENDING
        sampler.start(torch.tensor(logits, device=DEVICE), samples, slots)
        samples[1].history[-1] = last
        assert last_sampled[slots].tolist() == expected
        for sampling, token in zip(samples, expected, strict=True):
            sampling.history.append(token)


@pytest.mark.parametrize("uniform", [0, 1 - 1e-12])
def test_extreme_random_numbers_stay_inside_the_filter(uniform):
    logits = np.random.default_rng(0).standard_normal((1, 20_000), np.float32)
    [token] = sample_on_device(logits, [SamplingMetadata(SamplingParams(top_k=3), uniform, [], 0)]).tokens
    assert token in np.argsort(-logits[0])[:3]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_an_error(value):
    logits = np.zeros((1, 100), np.float32)
    logits[0, 7] = value
    with pytest.raises(TrtkitError, match="not finite"):
        sample_on_device(logits, [SamplingMetadata(SamplingParams(top_p=0.5), 0.5, [], 0)])


SPEC = replace(BASE, layers=1, vocab_size=64)
WEIGHTS = random_weights(SPEC, "float32", "int8")


def start_engine(spec=SPEC, length=96, **options):
    limits = Limits(3, length, 48)
    executor = CudaExecutor(spec, on_device(spec, WEIGHTS), limits, kv_plan=as_asked(spec, AUTO_KV), **options)
    return Engine(executor, limits, vocab_size=spec.vocab_size)


def is_greedy(request, spec=SPEC):
    logits = plain_logits(spec, WEIGHTS, request.tokens)[request.prompt_length - 1 : -1]
    return (logits.max(1) - logits[np.arange(len(logits)), request.reply]).max() < 0.02


@pytest.mark.parametrize("kv_cache_tokens", [1000, 96], ids=["roomy", "preempting"])
def test_greedy_replies_while_steps_overlap(kv_cache_tokens):
    prompts = [np.random.default_rng(length).integers(64, size=length).tolist() for length in (30, 29, 1, 60)]
    engine = start_engine(kv_cache_tokens=kv_cache_tokens)
    assert engine.executor.num_blocks <= 9
    for request in engine.generate(prompts, SamplingParams(max_tokens=5, temperature=0)):
        assert len(request.reply) == 5
        assert is_greedy(request)
    engine.close()


def test_warming_up_changes_no_reply():
    limits = Limits(1, 32, 2)
    executor = CudaExecutor(SPEC, on_device(SPEC, WEIGHTS), limits, kv_plan=as_asked(SPEC, AUTO_KV), kv_cache_tokens=32)
    executor.warm_up()
    engine = Engine(executor, limits, vocab_size=SPEC.vocab_size)
    assert is_greedy(engine.generate([[1, 2, 3]], SamplingParams(max_tokens=2, temperature=0))[0])


def test_a_windowed_request_longer_than_the_pool():
    spec = replace(SPEC, sliding_window=20)
    engine = start_engine(spec, 160, kv_cache_tokens=96)
    prompt = np.random.default_rng(0).integers(64, size=140).tolist()
    assert is_greedy(engine.generate([prompt], SamplingParams(max_tokens=2, temperature=0))[0], spec)


def test_a_draft_model_proposes_on_the_device():
    engine = start_engine(kv_cache_tokens=96)
    engine.speculator = Speculator(False, DraftModel(start_engine(kv_cache_tokens=96), 64, float), float)
    assert is_greedy(engine.generate([[1, 2, 3]], SamplingParams(max_tokens=5, temperature=0))[0])
    assert engine.speculator.num_accepted_tokens > 0


def test_logits_of_prompts_beside_a_running_reply(monkeypatch):
    monkeypatch.setattr("trtkit.runtime.executors.cuda._LOGIT_ROWS", 20)
    engine, tokens = start_engine(kv_cache_tokens=1000), list(range(60))
    scored = [engine.prepare(tokens[:length], None) for length in (5, 60)]
    reply = engine.prepare([1, 2], SamplingParams(max_tokens=3, temperature=0))
    for request in (scored[0], reply, scored[1]):
        engine.add(request)
    while engine.busy:
        engine.step()
    assert is_greedy(reply)
    for request in scored:
        expected = plain_logits(SPEC, WEIGHTS, request.tokens)
        assert relative_error(request.logits, expected, axis=1).max() < TOLERANCE["float32"]


def test_rows_after_draft_tokens_count_them_in_their_penalties_and_leave_no_trace():
    params = SamplingParams(temperature=0, frequency_penalty=1)
    sampler = CudaSampler(torch.zeros(2, dtype=torch.int32, device=DEVICE), 4)
    logits, history = np.array([[0, 2.8, 1.5, -9]] * 4, np.float32), [3]

    def tokens(rows, drafts):
        samples = [SamplingMetadata(params, 0.0, history, 1, None, drafts[:count]) for count in range(len(rows))]
        collect = sampler.start(torch.tensor(rows, device=DEVICE), samples, [1] * len(rows))
        sampler._last_sampled.tolist()  # waits for the device
        return collect().tokens

    assert tokens(logits, [1, 1, 2]) == [1, 1, 2, 1]
    history.append(1)
    logits[1] = np.nan  # no error, since it follows a rejected draft token
    assert tokens(logits[:2], [0])[0] == 1


def test_one_forward_pass_samples_verifies_scores_and_returns_logits(monkeypatch):
    monkeypatch.setattr("trtkit.runtime.executors.cuda._LOGIT_ROWS", 3)
    monkeypatch.setattr("trtkit.runtime.executors.cuda._SCORED_ROWS", 3)
    executor, params = start_engine(kv_cache_tokens=96).executor, SamplingParams(temperature=0, logprobs=2)
    prompt, drafted = [5, 6, 7, 8, 9, 10], [3]
    for _ in range(2):
        drafted.append(int(plain_logits(SPEC, WEIGHTS, drafted)[-1].argmax()))
    verifying = [SamplingMetadata(params, 0.0, [3], 1, None, drafted[1:end]) for end in (1, 2, 3)]
    chunks = [
        Chunk.returning_logits(0, 0, [1, 2], [0]),
        Chunk(1, 0, prompt, [[1]], [SamplingMetadata(params, 0.0, prompt, 6)], Scoring(prompt[2:], 3)),
        Chunk(2, 0, drafted, [[2]], verifying),
    ]
    rows = [plain_logits(SPEC, WEIGHTS, chunk.tokens)[-chunk.num_logit_rows :] for chunk in chunks]
    logits = np.concatenate(rows).astype(np.float32)
    expected = reduce_logits(logits, chunks)

    def values(output):
        entries = [*output.logprobs.values(), *output.scores[0]]
        return [value for entry in entries for value in (entry.chosen, *entry.top.values())]

    for output in (executor.submit(chunks)(), reduce_tensor(torch.tensor(logits, device=DEVICE), chunks)):
        assert output.tokens == expected.tokens
        assert output.tokens[1:3] == drafted[1:]
        assert list(output.logprobs) == [0, 1, 2, 3]
        assert values(output) == pytest.approx(values(expected), abs=0.02)
        assert relative_error(output.logits[0], rows[0], axis=1).max() < TOLERANCE["float32"]
