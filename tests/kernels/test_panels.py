import numpy as np
import pytest
import torch

from trtkit.kernels.panels import pack, packed_shape, unpack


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
