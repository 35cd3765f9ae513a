from dataclasses import replace

import numpy as np
import pytest
import torch

from support.specs import GROUPED_SPECS, coded, random_weights
from support.structures import STRUCTURES
from trtkit.errors import TrtkitError
from trtkit.kernels.panels import check_packed, pack, pack_weight, packed_shape, stored_as, unpack, unpack_weight
from trtkit.model.formats import INT4, INT4_G64, INT8, MXFP4, NVFP4
from trtkit.model.weights import Weight


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
@pytest.mark.parametrize("shape", [(5,), (1, 1), (32, 64), (33, 7), (3, 70, 10)])
def test_unpack_undoes_pack_in_numpy_and_torch(shape, dtype):
    values = np.random.default_rng(0).integers(-100, 100, shape).astype(dtype)
    packed = pack(values)
    assert packed.shape == packed_shape(shape)
    np.testing.assert_array_equal(unpack(packed, shape), values)
    np.testing.assert_array_equal(unpack(torch.from_numpy(packed), shape).numpy(), values)


def test_the_stored_order():
    packed = pack(np.arange(1, 100, dtype=np.int8).reshape(33, 3))
    assert packed[0, 0, :2].tolist() == [[1, 2], [4, 5]]
    assert packed[0, 1, :2].tolist() == [[3, 0], [6, 0]]
    assert packed[1, 0, :2].tolist() == [[97, 98], [0, 0]]


def random_matrix(weight_format, shape):
    return coded(np.random.default_rng(0).standard_normal(shape, np.float32), weight_format)


@pytest.mark.parametrize("weight_format", [INT8, *STRUCTURES], ids=str)
def test_any_rows_of_a_packed_weight_come_back_as_they_were(weight_format):
    shape = 2, 70, 304
    weight = random_matrix(weight_format, shape)
    packed, expected = pack_weight(weight), weight.dequantized()
    assert (packed.values.shape, packed.values.dtype) == stored_as(weight_format, shape)
    for rows, matrix, width in (range(70), 0, None), (range(5, 9), 1, None), (range(20, 99), 1, 37):
        found = unpack_weight(packed, shape, rows, matrix, width)
        assert found.format == weight_format
        np.testing.assert_array_equal(found.dequantized(), expected[matrix, rows.start : rows.stop, :width])


@pytest.mark.parametrize(("weight_format", "bits"), [(INT4, 4.125), (INT4_G64, 4.25), (NVFP4, 4.5), (MXFP4, 4.25)])
def test_four_bits_stay_packed(weight_format, bits):
    assert pack_weight(random_matrix(weight_format, (64, 256))).values.nbytes * 8 == bits * 64 * 256


def test_the_stored_order_of_int4():
    codes = np.zeros((33, 128), np.int8)
    codes[32, 8:16] = [-8, -7, -6, -5, 4, 5, 6, 7]
    packed = pack_weight(Weight(codes.astype(INT4.dtype), INT4, group_scales=np.full((33, 1), -0.75, np.float32)))
    record = packed.values[1, 0]
    assert record[:64].view("<f2").tolist() == [-0.75 * 2**15] + [0] * 31
    assert packed.scales.tolist() == [2**-15] * 33
    assert record[64:].view("<u4").reshape(16, 32)[:2, 0].tolist() == [0x88888888, 0xFD31EC20]


def test_group_scales_keep_11_bits_whatever_their_size_and_sign():
    rng = np.random.default_rng(0)
    sizes = 10.0 ** np.linspace(-20, 20, 40)[:, None] * 10.0 ** np.arange(0, -9, -1)
    scales = (sizes * rng.uniform(1, 2, sizes.shape) * rng.choice([-1, 1], sizes.shape)).astype(np.float32)
    scales[0] = scales[1, 4] = 0
    weight = replace(random_matrix(INT4, (40, 9 * 128)), group_scales=scales)
    found = unpack_weight(pack_weight(weight), weight.values.shape).group_scales
    np.testing.assert_allclose(found, scales, rtol=2**-11, atol=0)


def test_what_a_kernel_would_misread_is_not_packed():
    weight = random_matrix(replace(INT4_G64, has_zero_points=True, has_group_index=True), (32, 128))
    for zero_point in 9, -10, 0.5, np.nan:
        with pytest.raises(TrtkitError, match="zero points"):
            pack_weight(replace(weight, zero_points=np.full_like(weight.zero_points, zero_point)))
    with pytest.raises(TrtkitError, match="not all of 64 columns"):
        pack_weight(replace(weight, group_index=np.zeros(128, np.int32)))


DAMAGE = {
    "a record less": lambda weight: {"values": weight.values[:, 1:].copy()},
    "another group size": lambda weight: {"format": replace(weight.format, group_size=32)},
    "zero points": lambda weight: {"format": replace(weight.format, has_zero_points=True)},
    "groups within a word": lambda weight: {"format": replace(weight.format, group_size=4)},
    "few scales": lambda weight: {"scales": weight.scales[1:]},
    "narrow scales": lambda weight: {"scales": weight.scales.astype(np.float16)},
    "few factors": lambda weight: {"input_factors": weight.input_factors[1:]},
    "no index": lambda weight: {"group_index": None},
    "a short index": lambda weight: {"group_index": np.sort(weight.group_index)[:-1]},
    "a group too far": lambda weight: {"group_index": weight.group_index + 1},
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_groupwise_weight_is_refused(damage):
    spec, name = GROUPED_SPECS["learned"], "layers.1.ffn.down"
    weights = random_weights(spec, code_format=replace(INT4_G64, has_input_factors=True, has_group_index=True))
    packed = {name: pack_weight(weight) for name, weight in weights.items()}
    check_packed(spec, packed)
    with pytest.raises(TrtkitError, match=name):
        check_packed(spec, packed | {name: replace(packed[name], **DAMAGE[damage](packed[name]))})
