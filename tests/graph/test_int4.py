"""INT4 in the graph and in TensorRT's plans."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from support import quantized_sources
from support.checkpoints import whole_weights
from support.graphs import LIMITS, assert_fused
from support.plain_ops import plain_logits
from support.quantized_sources import TOKENS
from support.specs import coded
from support.tiny_models import save_tiny_model
from trtkit import LLM
from trtkit.build import build
from trtkit.build.tensorrt.target import format_obstacle
from trtkit.convert.model import open_model
from trtkit.convert.write import write_checkpoint
from trtkit.export import export_onnx
from trtkit.kernels.onnx.int4 import with_positive_scales
from trtkit.kernels.onnx.support import graph_obstacle
from trtkit.model.formats import FP8, FP8_BLOCK, INT4, INT4_G64, INTEGER4, NVFP4, unpack_nibbles
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight
from trtkit.quantize import quantize
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.manifest import read_manifest, weights_in_words
from trtkit.storage.source import locate


@pytest.mark.parametrize("asymmetric", [False, True])
def test_negative_scales_and_zero_points_are_kept_exactly(asymmetric):
    rng = np.random.default_rng(0)
    codes = rng.integers(-8, 8, (40, 96)).astype(INTEGER4)
    scales, zero_points = rng.integers(-9, 9, (2, 40, 3)).astype(np.float32)
    own = replace(INT4, group_size=32, has_zero_points=asymmetric)
    weight = Weight(codes, own, group_scales=scales / 64, zero_points=zero_points if asymmetric else None)
    positive = with_positive_scales(weight)
    groups = unpack_nibbles(positive.codes, INTEGER4, axis=1).astype(np.float32).reshape(40, 3, 32)
    restored = groups * positive.scales[..., None] + positive.offsets[..., None]
    assert (positive.scales > 0).all() and np.array_equal(restored.reshape(40, 96), weight.dequantized())


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    model = save_tiny_model("llama", folder / "model", hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    return quantize(model, folder / "checkpoint", quant="int4", layers="all", group_size=64)


@pytest.fixture(scope="module")
def mixed(plain):
    """Parts as tuning leaves them, with negative scales and the code -8, beside parts as other tools write them."""
    model = open_model(locate(plain))
    formats = {
        "layers.0.out": INT4,  # one group wide
        "layers.0.ffn.down": replace(INT4, group_size=32, has_zero_points=True),
        "head": replace(INT4, group_size=32, has_zero_points=True),
    }
    recipe = model.manifest.recipe.with_formats({model.weights[name]: own for name, own in formats.items()})

    def block(name, rows, matrix):
        weight = model.block(name, range(model.weights[name].shape[0]), matrix)
        if name in formats:
            weight = coded(weight.dequantized(), formats[name])
        elif weight.format == INT4_G64:
            signs = np.random.default_rng(0).choice(np.float32([-1, 1]), weight.group_scales.shape)
            codes = weight.values.astype(np.int8) * np.repeat(signs, 64, axis=1).astype(np.int8)
            codes[codes == -7] = -8
            weight = replace(weight, values=codes.astype(INTEGER4), group_scales=weight.group_scales * signs)
        return weight.select(slice(rows.start, rows.stop))

    changed = replace(model, manifest=replace(model.manifest, recipe=recipe), block=block)
    return write_checkpoint(changed, plain.with_name("mixed"), model.layout, "auto")


def exported(checkpoint, folder):
    """The graph's constants by name, once its logits have been checked."""
    with LLM(export_onnx(checkpoint, folder, **LIMITS), threads=1) as llm:
        logits, source = llm.logits(TOKENS), Checkpoint(checkpoint)
    expected = plain_logits(source.spec, whole_weights(source), TOKENS, LIMITS["max_seq_len"])
    assert (logits - expected).std() < 0.005 * expected.std()
    model = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    return {tensor.name.removeprefix("stored."): tensor for tensor in model.graph.initializer}


def test_plain_codes_stay_packed_and_need_no_offsets(plain, tmp_path):
    constants = exported(plain, tmp_path / "graph")
    assert len(constants["layers.0.ffn.up"].raw_data) == 256 * 128 // 2
    assert constants["head"].data_type == onnx.TensorProto.INT8
    assert not any(name.endswith(".offsets") for name in constants)


def test_a_mix_with_negative_scales_gives_its_logits_from_positive_ones(mixed, tmp_path):
    constants = exported(mixed, tmp_path / "graph")
    assert all((onnx.numpy_helper.to_array(x) > 0).all() for name, x in constants.items() if name.endswith(".scales"))
    assert {"layers.0.qkv.offsets", "layers.0.ffn.down.offsets", "head.offsets"} <= constants.keys()


@pytest.mark.parametrize(("name", "gpu"), [("plain", "a100"), ("mixed", "rtx4090")])
def test_tensorrt_fuses_dequantizing_with_every_gemm(name, gpu, request, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    checkpoint = request.getfixturevalue(name)
    assert_fused(build(checkpoint, tmp_path / "engine", backend="tensorrt", gpu=gpu, **LIMITS), checkpoint)


@pytest.mark.parametrize(("name", "held_as"), [("autoawq", "INT4"), ("block_fp8", "FLOAT16")])
def test_another_tools_file_gives_that_tools_logits(name, held_as, tmp_path):
    with LLM(export_onnx(quantized_sources.FOLDER / name, tmp_path / "graph", **LIMITS), threads=1) as llm:
        logits, expected = llm.logits(TOKENS), quantized_sources.expected(name)["logits"]
    assert (logits - expected).std() < 0.005 * expected.std()
    [up] = (x for x in onnx.load(llm.folder / "model.onnx").graph.initializer if x.name == "stored.layers.0.ffn.up")
    assert up.data_type == getattr(onnx.TensorProto, held_as)
    assert weights_in_words(read_manifest(llm.folder)).endswith("stored as float16") == (held_as == "FLOAT16")


def test_only_fp8_that_stays_fp8_needs_a_newer_card():
    assert format_obstacle(80, Recipe(FP8_BLOCK.name, imported_format=FP8_BLOCK)) is None
    assert "SM89" in format_obstacle(80, Recipe("int4", exceptions={"layers.0.ffn.down": FP8})).cause


def test_a_part_in_a_format_that_the_graph_lacks_is_refused(plain):
    recipe = Recipe("int4", exceptions={"layers.0.ffn.down": NVFP4})
    assert "no nvfp4 GEMM" in graph_obstacle(Checkpoint(plain).spec, recipe).cause
