from dataclasses import replace

import numpy as np
import pytest

from support.gpu import DEVICE, INTERPRETED, TOLERANCE
from support.specs import BASE, SPECS, random_weights
from trtkit.errors import TrtkitError
from trtkit.kernels.cuda import ops
from trtkit.kernels.panels import pack_weight
from trtkit.model.layers import Experts
from trtkit.runtime.executors import cuda_check, cuda_sampling
from trtkit.runtime.executors.router_ties import near_ties


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(cuda_check, "_STEPS", [(16, 0, 1), (1, 0, 0)])


def stored(spec, code_format="int8"):
    return {name: pack_weight(weight) for name, weight in random_weights(spec, "float16", code_format).items()}


def first_fault(spec, weights=None):
    return next(cuda_check.faults(spec, weights or stored(spec), DEVICE), None)


def spoil(monkeypatch, name, when=lambda *args, **options: True, how=lambda result: result.flip(-1)):
    right = getattr(ops, name)

    def wrong(*args, **options):
        return how(right(*args, **options)) if when(*args, **options) else right(*args, **options)

    monkeypatch.setattr(ops, name, wrong)


@pytest.mark.parametrize("name", SPECS)
def test_the_gpu_agrees_with_the_cpu(name, monkeypatch):
    monkeypatch.setattr(cuda_check, "_TOLERANCE", TOLERANCE["float16"])
    monkeypatch.setattr(cuda_check, "_sampler_faults", lambda *_: [])
    assert first_fault(SPECS[name]) is None


def test_a_wrong_kernel_is_refused_and_a_pass_is_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path))
    with monkeypatch.context() as broken:
        spoil(broken, "gemv")
        with pytest.raises(TrtkitError, match=r"disagrees with the CPU.*logits differ"):
            cuda_check.check_once(BASE, stored(BASE), DEVICE)

    cuda_check.check_once(BASE, stored(BASE), DEVICE)
    monkeypatch.setattr(cuda_check, "faults", lambda *_: pytest.fail("checked again"))
    cuda_check.check_once(BASE, stored(BASE), DEVICE)


def test_rounding_under_huge_attention_biases_is_not_taken_for_a_fault(monkeypatch):
    monkeypatch.setattr(cuda_check, "_sampler_faults", lambda *_: [])
    spec = replace(BASE, layers=1, qkv_bias=True)
    weights = stored(spec)
    weights["layers.0.qkv.bias"].values[: (spec.heads + spec.kv_heads) * spec.head_size].reshape(-1, 16)[:, -1] = 400
    assert first_fault(spec, weights) is None
    monkeypatch.setattr(cuda_check, "_tamed", lambda info, weight: weight)
    assert "logits differ" in first_fault(spec, weights)


def test_4_bit_activations_are_checked_apart_from_the_weights(monkeypatch):
    monkeypatch.setattr(cuda_check, "_TOLERANCE", TOLERANCE["float16"])
    monkeypatch.setattr(cuda_check, "_sampler_faults", lambda *_: [])
    spec = replace(BASE, layers=1, vocab_size=16, hidden_size=32, heads=2, kv_heads=1, ffn_width=32)
    assert first_fault(spec, stored(spec, "nvfp4-w4a4")) is None
    monkeypatch.setattr(cuda_check, "_step_faults", lambda *_: [])
    monkeypatch.setattr(cuda_check, "round_to_nvfp4", lambda values, scale: values)
    assert "other NVFP4 values" in first_fault(spec, stored(spec, "nvfp4-w4a4"))


def test_one_wrong_row_of_an_expert_model_is_found(monkeypatch):
    def negate_first_token(result):
        result[:, 0] *= -3
        return result

    spoil(monkeypatch, "gemm", lambda *args, **_: len(args) == 5, negate_first_token)
    assert "logits differ" in first_fault(SPECS["experts"])


def test_a_router_that_is_always_tied_excuses_no_kind_of_step(monkeypatch):
    monkeypatch.setattr(cuda_check, "near_ties", lambda logits, *_: np.ones(len(logits), bool))
    spoil(monkeypatch, "gemv")
    assert "no logits agree in steps of 1 tokens" in first_fault(SPECS["experts"])


def test_a_late_kind_of_layer_is_checked(monkeypatch):
    right = ops.attend
    monkeypatch.setattr(ops, "attend", lambda *args: right(*args) if args[-1].window else None)
    assert first_fault(replace(BASE, layers=6).with_windows((*5 * [24], 0))).startswith("with layer 5,")


def test_a_layer_that_differs_in_no_weight_is_checked_too(monkeypatch):
    checked, spec = [], replace(BASE, layers=5).overriding([2, 3], activation="relu").overriding([4], norm="layer")
    monkeypatch.setattr(cuda_check, "_sampler_faults", lambda *_: [])
    monkeypatch.setattr(cuda_check, "_step_faults", lambda alone, *_: checked.extend(alone.layer_specs) or [])
    assert first_fault(spec) is None
    assert checked == [spec.layer_specs[layer] for layer in (0, 2, 4)]


def test_a_late_format_is_checked(monkeypatch):
    spec = replace(BASE, layers=4)
    weights = stored(spec) | {"layers.3.ffn.down": stored(spec, None)["layers.3.ffn.down"]}
    spoil(monkeypatch, "gemm", lambda x, matrix, *_: matrix.inputs == 168 and not matrix.format.quantized)
    assert first_fault(spec, weights).startswith("with layer 3,")


@pytest.mark.parametrize("fault", ["penalties", "filters"])
def test_a_wrong_sampler_is_found(fault, monkeypatch):
    def unfiltered(logits, settings, sampled, right=cuda_sampling.sample):
        settings[:, 2] = 1
        return right(logits, settings, sampled)

    monkeypatch.setattr(cuda_check, "_step_faults", lambda *_: [])
    monkeypatch.setattr(cuda_sampling, *(("sample", unfiltered) if fault == "filters" else ("penalize", lambda *_: 0)))
    assert "samples another token" in first_fault(BASE)


@pytest.mark.parametrize(
    ("experts", "logits", "tied"),
    [
        (Experts(4, 2, 8), [3, 2.99, 1, 0], False),
        (Experts(4, 2, 8), [3, 1.01, 1, 0], True),
        (Experts(4, 4, 8), [1, 1, 1, 1], False),
        (Experts(4, 1, 8, groups=2), [3, 0, 1.01, 1], False),
        (Experts(4, 2, 8, groups=2), [3, 0, 2.99, 1], True),
        (Experts(4, 1, 8, groups=2, scoring="sigmoid"), [2, -2, 0.01, 0], True),
        (Experts(4, 1, 8, groups=2, scoring="sigmoid"), [2, 1, 1.99, -2], False),
    ],
)
def test_only_a_close_choice_is_a_tie(experts, logits, tied):
    assert near_ties(np.array([logits], float), None, experts, 0.02).tolist() == [tied]
