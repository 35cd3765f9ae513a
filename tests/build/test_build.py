import math
import tracemalloc

import numpy as np
import pytest

from support.checkpoints import whole_weight
from support.tiny_models import ORIGINAL_LENGTH, save_tiny_model
from trtkit.build import build, native
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.kernels.panels import check_packed, unpack, unpack_weight
from trtkit.model.limits import Limits
from trtkit.quantize import quantize
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.engine_folder import WEIGHTS_FILE, EngineFolder
from trtkit.storage.tensorfile import TensorFile


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt2", {"layers": "all"}), ("deepseek_v3", {"quant": "fp8"}), ("granitemoe", {"tp": 2})],
)
def test_an_engine_holds_the_checkpoints_weights(name, options, tmp_path, monkeypatch):
    monkeypatch.setattr("trtkit.model.row_runs.RUN_ELEMENTS", 1)
    checkpoint = Checkpoint(quantize(save_tiny_model(name, tmp_path / "model"), tmp_path / "checkpoint", **options))
    build(checkpoint.folder, tmp_path / "built")
    engine = EngineFolder((tmp_path / "built").rename(tmp_path / "moved"))
    assert (engine.spec, engine.manifest.recipe) == (checkpoint.spec, checkpoint.manifest.recipe)
    assert "dequantize + GEMM" in engine.fusions
    check_packed(engine.spec, engine.weights)
    for weight, info in checkpoint.inventory.items():
        expected, found = whole_weight(checkpoint, weight), engine.weights[weight]
        np.testing.assert_array_equal(unpack(found.values, info.shape), expected.values, strict=True)
        np.testing.assert_array_equal(found.scales, expected.scales)
        assert found.values.ndim == 1 or found.values.ctypes.data % 64 == 0


@pytest.mark.parametrize(("name", "quant"), [("llama", "int4"), ("granitemoe", "nvfp4-w4a4")])
def test_an_engine_holds_4_bit_weights_packed(name, quant, tmp_path, monkeypatch):
    monkeypatch.setattr("trtkit.model.row_runs.RUN_ELEMENTS", 1)
    model = save_tiny_model(name, tmp_path / "model", hidden_size=128, intermediate_size=192)
    checkpoint = Checkpoint(quantize(model, tmp_path / "checkpoint", quant=quant, layers="all"))
    engine = EngineFolder(build(checkpoint.folder, tmp_path / "engine").folder)
    check_packed(engine.spec, engine.weights)
    narrow = [info for info in checkpoint.inventory.values() if checkpoint.formats[info.name].bits == 4]
    assert {info.role for info in narrow} == {"attention", "ffn"}
    for info in narrow:
        packed = engine.weights[info.name]
        assert packed.values.nbytes <= math.prod(info.shape) * 4.5 / 8
        for matrix in range(info.stack_shape[0]):
            expected = checkpoint.block(info.name, matrix=matrix)
            found = unpack_weight(packed, info.shape, matrix=matrix)
            assert found.input_scale == expected.input_scale
            np.testing.assert_allclose(found.dequantized(), expected.dequantized(), rtol=2**-11, atol=0)


def test_a_hugging_face_model_is_converted_first_and_a_tied_head_stored_once(tmp_path):
    result = build(save_tiny_model("gpt2", tmp_path / "model"), tmp_path / "engine")
    engine = EngineFolder(result.folder)
    assert engine.weights["head"] is engine.weights["embedding"]
    assert "head" not in TensorFile(result.folder / WEIGHTS_FILE).tensors
    assert (result.folder / "generation_config.json").is_file()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["engine", "model"]
    assert (result.backend, result.limits, result.fusions) == (engine.backend, engine.limits, engine.fusions)
    assert not [fusion for fusion in result.fusions if fusion.startswith(("RoPE", "gate", "dequantize", "experts"))]


@pytest.mark.parametrize(
    ("name", "settings", "asked", "expected"),
    [
        ("llama", {}, {}, Limits(256, 512, 8192)),
        ("llama", {"max_position_embeddings": 100_000}, {}, Limits(256, 8192, 8192)),
        ("llama", {}, {"max_num_tokens": 64, "max_seq_len": 100}, Limits(64, 100, 64)),
        ("phi3_longrope", {}, {}, Limits(256, ORIGINAL_LENGTH, 8192)),
        ("phi3_longrope", {}, {"max_seq_len": 512}, Limits(256, 512, 8192)),
    ],
)
def test_a_dry_run_gives_the_limits_and_writes_nothing(name, settings, asked, expected, tmp_path):
    result = build(save_tiny_model(name, tmp_path / "model", **settings), tmp_path / "engine", dry_run=True, **asked)
    assert (result.backend, result.limits) == ("native", expected)
    assert "TensorRT-LLM" in result.reason
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "rtx4090"}, "Add --backend tensorrt"),
        ({"backend": "onnx"}, "Unknown backend"),
        ({"max_batch_size": 0}, "max_batch_size must"),
        ({"max_num_tokens": 0}, "max_num_tokens must"),
        ({"max_num_tokens": 10**12}, "max_num_tokens must"),
        ({"max_seq_len": 1.5}, "max_seq_len must"),
        ({"max_seq_len": 513}, "513.*512"),
        ({"max_batch_size": 64, "max_num_tokens": 32}, "below max_batch_size"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, message, llama, tmp_path):
    with pytest.raises(TrtkitError, match=message):
        build(llama, tmp_path / "engine", **options)
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_output_is_replaced(llama, tmp_path):
    checkpoint, engine = convert(llama, tmp_path / "checkpoint"), tmp_path / "engine"
    build(checkpoint, engine)
    build(checkpoint, engine, max_batch_size=3)
    (engine / "notes.txt").write_text("mine")
    for model, output, message in (
        (checkpoint, engine, "notes.txt"),
        (checkpoint, checkpoint, "being read"),
        (engine, tmp_path / "other", "engine already"),
    ):
        with pytest.raises(TrtkitError, match=message):
            build(model, output)
    assert EngineFolder(engine).limits.max_batch_size == 3


def test_an_interrupted_build_leaves_nothing(llama, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(native, "pack_weight", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build(llama, tmp_path / "engine")
    assert not list(tmp_path.iterdir())


def test_no_whole_matrix_is_ever_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("trtkit.model.row_runs.RUN_ELEMENTS", 2**16)
    checkpoint = convert(save_tiny_model("llama3", tmp_path / "model", vocab_size=60_000), tmp_path / "checkpoint")
    tracemalloc.start()
    try:
        build(checkpoint, tmp_path / "engine")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 60_000 * 128 * 2 / 3
