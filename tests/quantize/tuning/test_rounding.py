import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trtkit.model.formats import BF16, BFLOAT16, FLOAT4, FLOAT8, FP8, FP8_W8A8, INT4_G64, INT8, NVFP4
from trtkit.model.recipe import Recipe
from trtkit.model.weights import WeightInfo
from trtkit.quantize.tuning.allocation import ranked_upgrades, upgraded, within_budget
from trtkit.quantize.tuning.curvature import Curvature, CurvatureEstimate
from trtkit.quantize.tuning.drift import InputDrift
from trtkit.quantize.tuning.grids import grids_of, nearest
from trtkit.quantize.tuning.rounding import Rounder, expected_kl

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mixer(channels):
    """Makes rows whose channels are correlated."""
    return torch.logspace(0, -1, channels)[:, None] * torch.linalg.qr(torch.randn(channels, channels)).Q


@pytest.mark.parametrize(("weight_format", "dtype", "top"), [(FP8, FLOAT8, 448), (NVFP4, FLOAT4, 6)], ids=str)
def test_the_float_grids_are_those_of_ml_dtypes(weight_format, dtype, top):
    values = (torch.randn(5000) * torch.logspace(-4, 3, 5000)).numpy()
    expected = values.clip(-top, top).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(nearest(values, grids_of(weight_format).codes.packed()), expected)


def test_without_output_moments_the_codes_are_those_of_modelopts_gptq():
    theirs = pytest.importorskip("modelopt.torch.quantization.utils.calib_utils")
    if not hasattr(theirs, "gptq_blockwise_update"):
        pytest.skip("this ModelOpt lacks GPTQ")
    rows, weight = torch.randn(600, 150) @ mixer(150), torch.randn(80, 150)
    rows = rows[:, rows.square().sum(0).argsort(descending=True)]
    moment = rows.T @ rows
    found = Rounder(INT8, moment, 0).round(weight)
    expected = (weight / torch.from_numpy(found.scales)[:, None]).double()
    factor = theirs.compute_hessian_inverse(moment.double(), weight, 0)
    theirs.gptq_blockwise_update(expected, factor, 128, lambda x: x.round().clamp(-127, 127))
    # Where float32 tips a value to the next code, the rest of its row follows.
    assert (found.values == expected.numpy()).all(1).mean() > 0.9


@pytest.mark.parametrize("weight_format", [INT4_G64, NVFP4, INT8, FP8], ids=str)
def test_each_side_lowers_the_error_on_other_tokens_and_the_estimate_foretells_it(weight_format, tmp_path):
    weight, inputs, outputs = torch.randn(150, 192) * torch.rand(150, 1).add(0.5), mixer(192), mixer(150)
    weight[3], amax = 0, float(weight.abs().max())
    estimate = CurvatureEstimate(150, 192, CPU)
    for _ in range(40):
        estimate.add(torch.randn(200, 192) @ inputs, torch.randn(200, 150) @ outputs)
    estimate.result(8000).save(tmp_path / "curvature")
    curvature = Curvature.load(tmp_path / "curvature")

    def kl(input_moment, output_moments=()):
        rounded = Rounder(weight_format, input_moment, amax).round(weight, output_moments)
        for dtype in {INT4_G64: (np.float16, BFLOAT16), NVFP4: (FLOAT8,)}.get(weight_format, ()):
            np.testing.assert_array_equal(rounded.group_scales.astype(dtype).astype(np.float32), rounded.group_scales)
        assert weight_format != NVFP4 or (rounded.group_scales > 0).all()
        return float((outputs @ (torch.from_numpy(rounded.dequantized()) - weight) @ inputs.T).square().sum() / 2)

    plain, one_side, both = kl(torch.eye(192)), kl(curvature.inputs), kl(curvature.inputs, curvature.outputs)
    assert both < 0.7 * one_side < 0.7**2 * plain
    assert 0.9 < expected_kl(weight, curvature, [weight_format], amax)[0] / both < 2


@pytest.mark.parametrize("weight_format", [INT4_G64, NVFP4, FP8], ids=str)
def test_a_row_that_the_text_left_almost_silent_stays_near_its_values(weight_format):
    weight, outputs = torch.randn(96, 128), mixer(96)
    outputs[:, 5] = 0.005 * outputs[:, 6:].sum(1) + 0.001 * outputs[:, 5]
    rounder = Rounder(weight_format, torch.eye(128), float(weight.abs().max()))
    alone, with_feedback = (
        torch.from_numpy(rounder.round(weight, moments).dequantized()) - weight
        for moments in ([], [outputs.T @ outputs + 1e-7 * torch.eye(96)])
    )
    assert (with_feedback.norm(dim=1) / weight.norm(dim=1)).max() < 0.2
    assert (outputs @ with_feedback).square().sum() < 0.7 * (outputs @ alone).square().sum()


def test_drift_is_undone_where_the_input_predicts_it_and_chance_is_left_alone():
    exact, fault = torch.randn(4000, 32), 0.02 * torch.randn(32, 32)
    predictable, chance = InputDrift(32, CPU), InputDrift(32, CPU)
    for half, rows in enumerate(exact.chunk(2)):
        predictable.add(rows, rows + rows @ fault, half)
        chance.add(rows + 0.1 * torch.randn_like(rows), rows, half)
    drifted = exact + exact @ fault
    assert (drifted + drifted @ predictable.correction().T - exact).norm() < 0.15 * (drifted - exact).norm()
    assert chance.correction().norm() < 0.25 * 0.1 * 32 / 4000**0.5  # of what plain least squares would give


@pytest.mark.parametrize(("routed", "formats"), [(False, {FP8_W8A8, BF16}), (True, {BF16})])
def test_experts_with_fp4_inputs_mix_only_with_floats(routed, formats):
    weights = [WeightInfo("up", (2, 32, 32), "ffn", layer, routed=routed) for layer in range(2)]
    assert {x.format for x in ranked_upgrades(Recipe("nvfp4-w4a4"), weights, "bfloat16", {})} == formats


@given(st.lists(st.tuples(st.integers(1, 4), st.floats(0, 1)), min_size=1, max_size=12), st.floats(4.25, 15.9))
def test_a_budget_holds_and_no_step_that_fits_is_left_out(parts, bits):
    weights = [WeightInfo("ffn.down", (2 * size, 128), "ffn", layer) for layer, (size, _) in enumerate(parts)]
    recipe, costs = Recipe("int4", group_size=64), {}
    for weight, (_, cost) in zip(weights, parts, strict=True):
        costs |= {(weight.part_name, INT4_G64): cost, (weight.part_name, INT8): cost / 200}
    count = sum(weight.shape[0] * 128 for weight in weights)
    ranking = ranked_upgrades(recipe, weights, "bfloat16", costs)
    chosen = upgraded(recipe, within_budget(ranking, (bits - 4.25) * count / 8))
    spare = (bits - chosen.mean_bits(weights, "bfloat16")) * count / 8
    assert spare >= -1e-6 and any(map(chosen.covers, weights))
    next_formats = {INT4_G64: INT8, INT8: BF16, BF16: None}
    left = [x for x in ranking if next_formats[chosen.format_of(x.weights[0], "bfloat16")] == x.format]
    assert all(x.extra_bytes > spare - 1e-6 for x in left)
