"""The LoRA kernel alone, in sizes that fit no vector or tile."""

import numpy as np
import pytest

from trtkit.kernels.cpu.jit.program import KernelCall
from trtkit.kernels.cpu.lora.kernel import Tiles, shrink_and_expand
from trtkit.kernels.cpu.lora.packing import pack_segments
from trtkit.model.formats import BFLOAT16
from trtkit.model.lora import Lora, LowRankUpdate

INPUTS, OUTPUTS, STRIDE = 37, 53, 40
LORA_IDS = np.array([2, 0, 1, 2, 2, 2, 2], np.int32)
TILE_ROWS = np.array([2, 2, 2, 2, 0, 3, 4, 5, 6, 6, 6, 6], np.int32)


def update(rows, rank, size, dtype):
    rng = np.random.default_rng(rank)
    a, b = (rng.standard_normal(shape) for shape in ((rank, INPUTS), (len(rows), rank)))
    factors = tuple(x.astype(dtype).astype(np.float32) for x in (a * size, b / size))
    return LowRankUpdate(rows, rank, 0.3, lambda: factors)


@pytest.mark.parametrize("two_chains", [False, True])
@pytest.mark.parametrize(
    ("dtype", "size", "bound"), [(BFLOAT16, 1, 1e-6), (BFLOAT16, 1e12, 1e-6), (np.float32, 1, 1e-3)]
)
def test_it_writes_each_rows_own_product_and_nothing_else(two_chains, dtype, size, bound):
    loras = [
        Lora("a", {"m": [update(range(5, 22), 1, size, dtype), update(range(30, 50), 17, size, dtype)]}),
        Lora("b", {"m": [update(range(OUTPUTS), 6, size, dtype)]}),
    ]
    source = np.random.default_rng(0).standard_normal((len(LORA_IDS), STRIDE), np.float32)
    source[:, INPUTS:] = source[1] = np.nan
    target, segments = np.full((len(LORA_IDS), OUTPUTS), 7, np.float32), pack_segments(loras, {"m": 0}, OUTPUTS, INPUTS)
    scratch, tiles = np.full(4 * 32, np.nan, np.float32), Tiles(TILE_ROWS, LORA_IDS)
    call = KernelCall(
        shrink_and_expand, target, OUTPUTS, source, STRIDE, INPUTS, tiles, segments, scratch, 32, two_chains
    )
    call.load()

    for task in reversed(range(3 * segments.per_lora)):
        call(task, 0)

    expected = np.where(LORA_IDS[:, None], 0.0, np.full(target.shape, 7.0))
    for row in np.flatnonzero(LORA_IDS):
        for own in loras[LORA_IDS[row] - 1].updates["m"]:
            a, b = (factor.astype(np.float64) for factor in own.read())
            expected[row, own.rows] = own.scale * b @ a @ source[row, :INPUTS]
    assert np.abs(target - expected).max() < bound * np.abs(expected).max()
