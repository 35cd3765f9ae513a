from dataclasses import replace

import numpy as np
import pytest
import torch

from support.gpu import DEVICE, on_device, relative_error, run_steps
from support.plain_ops import plain_logits
from support.specs import SPECS, random_weights
from trtkit.kernels.cuda.decoder import CudaDecoder
from trtkit.kernels.cuda.float8_inputs import round_to_float8
from trtkit.kernels.cuda.state import DeviceState
from trtkit.model.limits import Limits


def test_rounding_equals_the_cast_for_every_float16():
    values = torch.arange(2**16).to(torch.int16).view(torch.float16).float()
    values = values[values.isfinite()]
    expected = (values * 4).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 4
    assert round_to_float8(values.to(DEVICE), 0.25).cpu().equal(expected)


@pytest.mark.parametrize("name", ["grouped", "experts"])
def test_inputs_are_rounded_for_every_matrix_that_has_a_scale(name):
    spec, limits, tokens = replace(SPECS[name], layers=1), Limits(1, 32, 32), [5, 6, 7, 8, 9]
    # A scale this small clips the inputs, which shows more plainly than rounding.
    plain = random_weights(spec, "float32", "fp8", ("ffn", "attention"))
    weights = {
        key: weight if weight.scales is None else replace(weight, input_scale=0.5 / 448)
        for key, weight in plain.items()
    }
    decoder = CudaDecoder(DeviceState(spec, on_device(spec, weights), limits, 1), limits)
    [logits] = run_steps(lambda batch: decoder.run(batch).cpu().numpy(), [tokens], [(4,), (1,)], 1)
    assert np.max(relative_error(logits, plain_logits(spec, weights, tokens), axis=1)) < 0.01
    assert relative_error(logits, plain_logits(spec, plain, tokens)) > 0.1
