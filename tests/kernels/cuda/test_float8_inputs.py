from dataclasses import replace

import numpy as np
import pytest
import torch

from support.gpu import DEVICE, INTERPRETED, on_device, relative_error, run_steps
from support.plain_ops import plain_logits
from support.specs import SPECS, random_weights
from trtkit.kernels.cuda.decoder import CudaDecoder
from trtkit.kernels.cuda.gemm.input_rounding import round_to_float8
from trtkit.kernels.cuda.gemm.kernel import gemm
from trtkit.kernels.cuda.gemm.matrix import Matrix
from trtkit.kernels.cuda.launch import Card
from trtkit.kernels.cuda.state import DeviceState
from trtkit.model.formats import FP8_W8A8
from trtkit.model.limits import Limits


def test_rounding_equals_the_cast_for_every_float16():
    values = torch.arange(2**16).to(torch.int16).view(torch.float16).float()
    values = values[values.isfinite()]
    expected = (values * 4).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 4
    assert round_to_float8(values.to(DEVICE), 0.25).cpu().equal(expected)


@pytest.fixture(params=["this card's cores", "16-bit cores"])
def cores(request, monkeypatch):
    if request.param == "16-bit cores":
        monkeypatch.setattr(Card, "has_float8", False)


@pytest.mark.parametrize(("tokens", "inputs"), [(3, 2232), (150, 200)])
def test_gemms_equal_those_of_torchs_fp8_casts(tokens, inputs, cores):
    torch.manual_seed(0)
    x, codes = torch.randn(tokens, inputs).half(), (60 * torch.randn(74, inputs)).to(torch.float8_e4m3fn)
    scales, input_scale = (0.5 + torch.rand(74)) / 1000, 2.0**-7
    rounded = (x.float() / input_scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * input_scale
    matrix = Matrix(codes.view(torch.uint8).to(DEVICE), FP8_W8A8, scales.to(DEVICE), input_scale=input_scale)
    result = gemm(x.to(DEVICE), matrix, torch.float32).sum(0).cpu()
    # Without the rounding it would be 0.03. FP8 tensor cores keep fewer bits of a sum than float32 does.
    assert relative_error(result, rounded @ codes.double().T * scales, axis=1).max() < (1e-5 if INTERPRETED else 0.01)


@pytest.mark.parametrize("name", ["grouped", "experts"])
def test_inputs_are_rounded_for_every_matrix_that_has_a_scale(name, cores):
    spec, limits, tokens = replace(SPECS[name], layers=1), Limits(1, 32, 32), [5, 6, 7, 8, 9]
    # A scale this small clips the inputs, which shows more plainly than rounding.
    plain = random_weights(spec, "float32", "fp8", ("ffn", "attention"))
    weights = {
        key: replace(weight, format=FP8_W8A8, input_scale=0.5 / 448) if weight.format.quantized else weight
        for key, weight in plain.items()
    }
    decoder = CudaDecoder(DeviceState(spec, on_device(spec, weights), limits, 1), limits)
    [logits] = run_steps(lambda batch: decoder.run(batch).cpu().numpy(), [tokens], [(4,), (1,)], 1)
    assert np.max(relative_error(logits, plain_logits(spec, weights, tokens), axis=1)) < 0.01
    assert relative_error(logits, plain_logits(spec, plain, tokens)) > 0.1
