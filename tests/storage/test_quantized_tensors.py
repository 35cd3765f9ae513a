from dataclasses import replace

import numpy as np
import pytest

from support.checkpoints import matrix_of
from support.specs import coded
from trtkit.errors import TrtkitError
from trtkit.model.formats import FP8, FP8_BLOCK, FP8_W8A8, INT4, MXFP4, NVFP4_W4A4
from trtkit.storage.modelopt_layout import hf_quant_configs, hf_tensors
from trtkit.storage.tensorfile import TensorFile, TensorWriter

AWQ = replace(INT4, has_input_factors=True)
GPTQ = replace(INT4, group_size=48, has_zero_points=True, has_group_index=True)
VALUES = np.random.default_rng(0).standard_normal((2, 200, 160), np.float32)


def written(weight, path, **options):
    tensors = hf_tensors("m.weight", weight.format, weight.values.shape, "bfloat16", **options)
    writer = TensorWriter(path, tensors.tensors)
    for matrix in range(2):
        for start in range(0, 200, 70):
            tensors.write(writer, 200 * matrix + start, matrix_of(weight, matrix).select(slice(start, start + 70)))
    return tensors, TensorFile(path)


@pytest.mark.parametrize("weight_format", [FP8_W8A8, FP8_BLOCK, AWQ, GPTQ, MXFP4, NVFP4_W4A4], ids=str)
def test_any_rows_of_a_stack_come_back_though_blocks_and_groups_end_short(weight_format, tmp_path):
    weight = coded(VALUES, weight_format)
    tensors, file = written(weight, tmp_path / "file")
    for matrix, rows in ((0, range(200)), (1, range(127, 130)), (1, range(199, 200))):
        found = tensors.read(lambda _: file, range(200 * matrix + rows.start, 200 * matrix + rows.stop))
        assert found.input_scale == weight.input_scale
        assert np.array_equal(found.dequantized(), weight.dequantized()[matrix, rows.start : rows.stop])
    if weight_format == FP8_BLOCK:
        assert file.tensors["m.weight_scale"].shape == (2, 2, 2)


def test_a_row_parallel_int4_matrix_gets_input_factors_of_one(tmp_path):
    _, file = written(coded(VALUES, INT4), tmp_path / "file", row_parallel=True)
    assert file.read("m.pre_quant_scale").astype(float).tolist() == [[1] * 160] * 2


def test_rows_that_disagree_on_a_shared_scale_are_refused(tmp_path):
    weight = coded(VALUES, FP8)  # with a scale for each row
    with pytest.raises(TrtkitError, match=r"must share one m\.weight_scale"):
        written(weight, tmp_path / "file")


def test_blocks_that_have_shifted_are_not_stored_as_if_they_had_not(tmp_path):
    weight = coded(VALUES, FP8_BLOCK)
    with pytest.raises(ValueError, match="within a block"):
        written(replace(weight, group_scales=np.roll(weight.group_scales, 5, axis=1)), tmp_path / "file")


def test_a_group_index_that_names_no_group_is_refused(tmp_path):
    weight = coded(VALUES, GPTQ)
    tensors, file = written(replace(weight, group_index=weight.group_index - 1), tmp_path / "file")
    with pytest.raises(TrtkitError, match=r"usable m\.weight_g_idx"):
        tensors.read(lambda _: file, range(2))


def test_configs_never_give_a_loader_a_name_that_it_would_misread():
    awq, gptq = (hf_quant_configs({"up": INT4, "down": own}, [], None)[0]["quantization"] for own in (AWQ, GPTQ))
    assert (awq["quant_algo"], awq["pre_quant_scale"]) == ("W4A16_AWQ", True)
    assert [x["quant_algo"] for x in gptq["quantized_layers"].values()] == ["W4A16_AWQ", GPTQ.name]
