import math

import numpy as np
import pytest
import torch
from transformers.generation import logits_process

from trtkit.errors import TrtkitError
from trtkit.kernels.cpu import sampler
from trtkit.kernels.cpu.sampling import NOT_FINITE
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.sampling import logprobs_of, sample
from trtkit.runtime.step import SamplingMetadata

HISTORY = [3, 5, 5, 8, 13, 8, 8]
ALMOST_ONE = math.nextafter(1, 0)


def sampled(logits, uniform=0.0, **options):
    return sample(np.asarray(logits, np.float32), SamplingMetadata(SamplingParams(**options), uniform, HISTORY, 3))


def transformers_probabilities(logits, params):
    steps = [
        logits_process.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        logits_process.TemperatureLogitsWarper(params.temperature),
        logits_process.TopKLogitsWarper(params.top_k or len(logits)),
        logits_process.TopPLogitsWarper(params.top_p),
        logits_process.MinPLogitsWarper(params.min_p),
    ]
    scores = logits_process.LogitsProcessorList(steps)(torch.tensor([HISTORY]), torch.tensor(logits)[None].double())
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(("size", "spread"), [(20, 1), (1000, 3), (20_001, 0.1), (20_001, 4)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.4},
        {"top_k": 1},
        {"top_k": 40},
        {"top_k": 10**6},
        {"top_p": 0.9},
        {"top_p": 1e-6},
        {"min_p": 0.1},
        {"temperature": 1.5, "top_k": 900, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 1.4},
    ],
)
def test_samples_follow_the_distribution_of_transformers(size, spread, options):
    rng = np.random.default_rng(size)
    logits = rng.standard_normal(size, np.float32) * np.float32(spread)
    probabilities, before = transformers_probabilities(logits, SamplingParams(**options)), logits.copy()
    ends = probabilities.cumsum()
    for uniform in [0, *rng.random(30), ALMOST_ONE]:
        token = sampled(logits, uniform, **options)
        assert probabilities[token] > 0
        assert ends[token] - probabilities[token] - 1e-5 <= uniform <= ends[token] + 1e-5
    assert np.array_equal(logits, before)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0.1}, {"min_p": 1}])
def test_filters_keep_ties(options):
    assert [sampled([0, 2, 1, 2, -np.inf], uniform, **options) for uniform in (0, 0.49, 0.5, ALMOST_ONE)] == [
        1,
        1,
        3,
        3,
    ]


def test_presence_and_frequency_count_only_the_reply():
    logits = np.zeros(20)
    logits[[5, 8, 13]] = 1, 3, 2.5
    assert sampled(logits, temperature=0) == 8
    assert sampled(logits, temperature=0, presence_penalty=1.9) == 8
    assert sampled(logits, temperature=0, presence_penalty=2.1) == 5
    assert sampled(logits, temperature=0, frequency_penalty=0.3) == 13


@pytest.mark.parametrize("count", [0, 3, 20])
def test_logprobs(count):
    logits = np.random.default_rng(0).standard_normal(10, np.float32) * 30
    expected = torch.tensor(logits).log_softmax(-1)
    found = logprobs_of(logits, 4, count)
    assert found.chosen == pytest.approx(expected[4].item(), abs=1e-4)
    assert list(found.top) == expected.argsort(descending=True)[:count].tolist()
    assert list(found.top.values()) == pytest.approx(expected[list(found.top)].tolist(), abs=1e-4)


@pytest.mark.parametrize("size", [1, 15, 512, 1203])
def test_the_kernel_takes_the_first_of_the_likeliest_and_notices_broken_logits(size):
    greedy = sampler.SamplingTask(0, 0, 1, 0, 0)
    logits = np.random.default_rng(size).standard_normal(size, np.float32).round() - 9
    assert sampler.sample(logits, greedy) == logits.argmax()
    assert sampler.sample(np.full(size, -np.inf, np.float32), greedy) == NOT_FINITE
    for place in (0, size // 2, size - 1):
        for value in (np.nan, np.inf):
            assert sampler.sample(np.where(np.arange(size) == place, value, logits), greedy) == NOT_FINITE


def test_broken_logits_are_an_error_instead_of_a_token():
    with pytest.raises(TrtkitError, match="not finite"):
        sampled([0, np.nan, 1], temperature=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", -1),
        ("max_tokens", 2.5),
        ("temperature", -1),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("temperature", "hot"),
        ("top_k", -2),
        ("top_p", -0.1),
        ("min_p", 1.1),
        ("repetition_penalty", 0),
        ("seed", 0.5),
        ("logprobs", 21),
        ("stop", ""),
        ("stop", 5),
        ("stop_token_ids", ["x"]),
        ("ignore_eos", "false"),
        ("n", 0),
    ],
)
def test_bad_parameters_are_named(name, value):
    with pytest.raises(TrtkitError, match=f"^{name} must be"):
        SamplingParams(**{name: value})
