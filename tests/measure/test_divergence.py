import numpy as np
import pytest
import torch

from trtkit.measure import divergence
from trtkit.measure.divergence import compare, mean_and_error


def test_each_figure_is_what_torch_gives(monkeypatch):
    monkeypatch.setattr(divergence, "_CACHED_LOGITS", 200)
    rng = np.random.default_rng(0)
    reference = 3 * rng.standard_normal((30, 50), np.float32)
    candidate, window = reference + rng.standard_normal((30, 50), np.float32), rng.integers(50, size=30).tolist()
    found = compare(np.split(reference, [1, 20]), np.split(candidate, [7, 20, 29]), window)

    p, q = (torch.tensor(x[:-1], dtype=torch.float64) for x in (reference, candidate))
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (p, q)))
    assert found["kl"] == pytest.approx(kl.numpy(), abs=1e-5)
    for side, logits in enumerate((p, q)):
        nll = torch.nn.functional.cross_entropy(logits, torch.tensor(window[1:]), reduction="none")
        assert found["nll"][:, side] == pytest.approx(nll.numpy(), abs=1e-5)
        assert found["choice"][:, side].tolist() == logits.argmax(1).tolist()
    shared = [len({*a.argsort()[-5:].tolist()} & {*b.argsort()[-5:].tolist()}) / 5 for a, b in zip(p, q, strict=True)]
    assert found["shared_top"] == pytest.approx(shared)


def test_logits_that_are_not_numbers_count_against_the_candidate():
    reference = np.array([[9, 0, 0]] * 3, np.float32)
    found = compare([reference[:1], reference[1:]], [reference * np.array([[1], [np.nan], [1]], np.float32)], [0, 1, 2])
    assert found["is_broken"].tolist() == [False, True]
    assert found["kl"] == pytest.approx([0, np.log(3)], abs=0.01)


def test_the_standard_error_is_over_windows():
    assert mean_and_error(np.array([[1.0] * 9, [3.0] * 9])) == pytest.approx((2, 1))
    assert mean_and_error(np.array([[1.0]])) == (1, 0)
    assert mean_and_error([np.ones(3), np.full(1, 5.0)]) == pytest.approx((2, 1.5))


@pytest.mark.parametrize("least", [-np.inf, np.finfo(np.float32).min])
def test_tokens_that_both_models_rule_out_change_nothing(least):
    reference, candidate = np.random.default_rng(0).normal(size=(2, 4, 8)).astype(np.float32)
    padded = [np.pad(x, [(0, 0), (0, 3)], constant_values=least) for x in (reference, candidate)]
    found, expected = compare(padded[:1], padded[1:], range(4)), compare([reference], [candidate], range(4))
    assert not found["is_broken"].any() and found["kl"] == pytest.approx(expected["kl"])
