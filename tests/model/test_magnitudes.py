"""The estimated size of each GEMM's inputs, against the inputs that the plain operations give it."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from support.plain_ops import PlainOps
from support.specs import BASE, CPU_SPECS, RECURRENT_SPECS, SPECS, random_weights
from trtkit.kernels.panels import pack_weight, packed_magnitudes
from trtkit.model.decoder import forward
from trtkit.model.weights import inventory

ALL_SPECS = SPECS | CPU_SPECS | RECURRENT_SPECS | {"no_final_norm": replace(BASE, final_norm=False)}


class RecordingOps(PlainOps):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.inputs = defaultdict(list)

    def linear(self, rows, matrix, expert=...):
        self.inputs[matrix].append(np.atleast_2d(rows))
        return super().linear(rows, matrix, expert)


def magnitudes_of(spec, weights):
    return packed_magnitudes(spec, {name: pack_weight(weight) for name, weight in weights.items()})


@pytest.mark.parametrize("name", ALL_SPECS)
def test_every_gemm_has_an_estimate_of_the_right_size(name):
    spec = ALL_SPECS[name]
    weights = random_weights(spec, "float32")
    for index, info in enumerate(inventory(spec).values()):
        if info.kind in ("ffn_norm", "final_norm", "experts_norm", "router_norm", "mamba.norm", "delta.norm"):
            weights[info.name].values[:] *= 30 if index % 2 else 1 / 30  # so that the wrong norm would show
    magnitudes = magnitudes_of(spec, weights)
    ops = RecordingOps(spec, weights, list(range(12)), 12)
    forward(spec, ops)
    for matrix, info in inventory(spec).items():
        if info.is_multiplied:
            estimate = magnitudes.input_of(matrix).mean_square
            assert estimate.shape == info.shape[-1:], matrix
            if ops.inputs[matrix]:
                # Activations and attention's averaging, which the estimates leave out, only make values smaller.
                assert 0.2 < estimate.mean() / np.square(np.concatenate(ops.inputs[matrix])).mean() < 100, matrix


@pytest.mark.parametrize(
    ("name", "maker", "row", "reader", "column"),
    [
        ("delta_net", "layers.0.delta.norm", 3, "layers.0.delta.out", 43),
        ("mamba", "layers.0.mamba.norm", 3, "layers.0.mamba.out", 3),
        ("half_layers", "layers.3.to_latent", 3, "layers.3.experts.up", 3),
        ("post_ln", "layers.0.ffn_norm", 3, "layers.1.qkv", 3),
        ("post_ln", "project_out", 3, "head", 3),
        ("gated_attention", "layers.0.qkv", 8 * 32 + 3, "layers.0.out", 3),
    ],
)
def test_an_estimate_follows_a_rescaled_channel(name, maker, row, reader, column):
    spec = ALL_SPECS[name]
    weights = random_weights(spec, "float32")
    before = magnitudes_of(spec, weights).input_of(reader).variance
    weights[maker].values[row] *= 64
    ratios = magnitudes_of(spec, weights).input_of(reader).variance / before
    assert (ratios[column], ratios[column + 1]) == pytest.approx((64**2, 1), rel=1e-4)
