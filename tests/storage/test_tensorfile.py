import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_file as save_torch

from trtkit.errors import TrtkitError
from trtkit.model.weights import Weight
from trtkit.storage.tensorfile import OPAQUE, TensorFile, TensorInfo, TensorWriter

TENSORS = {
    "odd": np.arange(7, dtype=np.int8),
    "matrix": np.arange(15, dtype=np.float16).reshape(5, 3),
    "stack": np.arange(96, dtype=np.float32).reshape(2, 6, 8),
}


def test_what_is_written_in_any_order_loads_in_safetensors(tmp_path):
    path = tmp_path / "file.safetensors"
    writer = TensorWriter(path, {name: TensorInfo(x.shape, x.dtype) for name, x in TENSORS.items()})
    for name, values in TENSORS.items():
        rows = values.reshape(-1, *writer.tensors[name].row_shape)
        writer.write(name, rows[2:], 2)
        writer.write(name, rows[:2])

    np.testing.assert_equal(load_file(path), TENSORS)
    assert TensorFile(path).view("stack").ctypes.data % 64 == 0


@pytest.mark.parametrize(("values", "row"), [(np.zeros((2, 3), np.float16), 4), (np.zeros((1, 3), np.float32), 0)])
def test_a_block_that_does_not_fit_is_not_written(values, row, tmp_path):
    writer = TensorWriter(tmp_path / "file", {"matrix": TensorInfo((5, 3), np.dtype(np.float16))})
    with pytest.raises(ValueError, match="does not fit"):
        writer.write("matrix", values, row)


def test_what_safetensors_wrote_is_read_whole_or_in_parts(tmp_path):
    save_file(TENSORS, tmp_path / "file")
    file = TensorFile(tmp_path / "file")
    for name, values in TENSORS.items():
        np.testing.assert_equal([file.view(name), file.read(name)], [values, values])
    np.testing.assert_equal(file.read("stack", range(7, 9)), TENSORS["stack"][1, 1:3])
    np.testing.assert_equal(file.read("odd", range(2, 4)), [2, 3])
    np.testing.assert_equal(file.read_columns("matrix", range(1, 3)), TENSORS["matrix"].T[1:])


@pytest.mark.parametrize(
    "name",
    ["bool", "uint8", "int8", "int16", "uint16", "int32", "int64", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"],
)
def test_every_type_is_read_as_itself_and_is_no_float_weight(name, tmp_path):
    tensor = torch.tensor([[1, 2, 4], [8, 16, 64]]).to(getattr(torch, name))
    save_torch({"tensor": tensor}, tmp_path / "file")
    values = TensorFile(tmp_path / "file").read("tensor", range(1, 2))
    assert values.dtype.name == name and values.astype(np.float32).tolist() == tensor[1:].float().tolist()
    with pytest.raises(ValueError, match="not floats"):
        Weight.floats(values)


@pytest.mark.parametrize(
    ("dtype", "shape", "found"),
    [("F4", [3, 4], (3, 2)), ("F4", [4, 3], (6,)), ("F6_E2M3", [2, 4], (2, 3)), ("NEW", [5], (6,)), ("F4", [6], None)],
)
def test_packed_and_unknown_types_are_raw_bytes(dtype, shape, found, tmp_path):
    text = json.dumps({"a": {"dtype": dtype, "shape": shape, "data_offsets": [0, 6]}}).encode()
    (tmp_path / "file").write_bytes(len(text).to_bytes(8, "little") + text + b"abcdef")
    if found is None:
        with pytest.raises(TrtkitError, match="damaged header"):
            TensorFile(tmp_path / "file")
    else:
        values = TensorFile(tmp_path / "file").read("a")
        assert (values.dtype, values.shape, values.tobytes()) == (OPAQUE, found, b"abcdef")


def entry(shape, offsets):
    return {"dtype": "F32", "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": 3},
        {"a": entry([3], [0, 8])},
        {"a": entry([-2, -1], [0, 8])},
        {"a": entry([2.0], [0, 8])},
        {"a": entry([2], [0, 8]), "b": entry([1], [4, 8])},
        {"a": entry([1], [4, 8])},
    ],
)
def test_an_inconsistent_header_is_refused(header, tmp_path):
    text = json.dumps(header).encode()
    (tmp_path / "file").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(TrtkitError, match="file has a damaged header"):
        TensorFile(tmp_path / "file")


def test_a_file_that_shrinks_while_open_is_noticed(tmp_path):
    save_file({"stack": TENSORS["stack"]}, tmp_path / "file")
    file = TensorFile(tmp_path / "file")
    file.path.write_bytes(file.path.read_bytes()[:-4])
    with pytest.raises(TrtkitError, match="cut short"):
        file.read("stack")
