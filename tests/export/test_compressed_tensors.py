"""transformers, through the compressed-tensors library, computes from an export what the checkpoint computes."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import any_models, quantized_sources
from support.checkpoints import whole_weights
from support.plain_ops import plain_logits, rounded_inputs
from support.tiny_models import TOKENS, assert_close, reference_logits, reference_model, save_tiny_model
from trtkit.convert.hf_layout.compressed_tensors import CompressedTensorsEncoding
from trtkit.errors import TrtkitError
from trtkit.export import export_hf
from trtkit.quantize import calibration, quantize
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.tensorfile import TensorFile, TensorWriter

pytest.importorskip("compressed_tensors")
pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(transformers.__version__ < "5", reason="this transformers needs an older compressed-tensors"),
]
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(autouse=True)
def fixed_text(monkeypatch):
    monkeypatch.setattr(calibration, "calibration_windows", lambda *_: [TOKENS])


@pytest.fixture(autouse=True)
def fp4_in_float32(monkeypatch):
    """The library unpacks FP4 to bfloat16 whatever the model's type, and that much rounding would hide small faults."""
    from compressed_tensors.compressors.nvfp4 import base

    unpack = base.unpack_fp4_from_uint8
    monkeypatch.setattr(base, "unpack_fp4_from_uint8", lambda *arguments: unpack(*arguments, dtype=torch.float32))


def exported(model, tmp_path, **options):
    return export_hf(model, tmp_path / "export", format="compressed-tensors", **options)


def loaded(folder, **options):
    options |= {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, unmatched = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(unmatched.values())
    return model


def groups(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"].values()


@pytest.mark.parametrize(
    ("name", "quant", "layers", "bits"),
    [
        ("llama", "int8", "ffn", [8]),
        ("llama3", "fp8", "all", [8]),  # whose head is tied until it is quantized
        ("qwen2", "int4", "ffn", [4]),
        ("phi3", "nvfp4", "all", [4, 8]),
        ("mixtral", "int4", "all", [4, 8]),
        ("qwen3_moe", "int4", "all", [4, 8]),  # whose experts are too narrow for groups
    ],
)
def test_transformers_gives_the_logits_of_the_checkpoint(name, quant, layers, bits, tmp_path):
    source = save_tiny_model(name, tmp_path / "model")
    checkpoint = quantize(source, tmp_path / "checkpoint", quant=quant, layers=layers)
    folder = exported(checkpoint, tmp_path)

    assert sorted(group["weights"]["num_bits"] for group in groups(folder)) == bits
    wanted = reference_logits(reference_model(source, checkpoint), TOKENS)
    assert_close(reference_logits(loaded(folder), TOKENS), wanted, 1e-4)


@pytest.mark.parametrize("quant", ["fp8-w8a8", "nvfp4-w4a4"])
def test_transformers_rounds_inputs_by_the_calibrated_scale(quant, tmp_path):
    checkpoint = quantize(save_tiny_model("llama", tmp_path / "model"), tmp_path / "checkpoint", quant=quant)
    model, seen = loaded(exported(checkpoint, tmp_path)), {}
    # One matrix, since later ones would magnify an input that lies between two codes.
    model.get_submodule(DOWN).register_forward_hook(lambda _, inputs, output: seen.update(x=inputs[0][0], y=output[0]))
    reference_logits(model, TOKENS)

    weight, inputs = Checkpoint(checkpoint).block("layers.0.ffn.down"), seen["x"].numpy()
    wanted = rounded_inputs(inputs.astype(np.float64), weight) @ weight.dequantized().T
    errors, unrounded = (np.abs(x - wanted).max(1) for x in (seen["y"].numpy(), inputs @ weight.dequantized().T))
    assert np.quantile(errors, 0.9) < 1e-3 * unrounded.min()


@pytest.mark.parametrize(
    "name", ["autoawq", "autoround_gptq", "modelopt_mixed", "ct_w4a16_asym", "modelopt_block_fp8", "ct_mixed"]
)
def test_another_tools_codes_travel(name, tmp_path):
    folder = exported(quantized_sources.FOLDER / name, tmp_path)
    # transformers takes zero points in no other way, even from llm-compressor's own files.
    dequantize = not all(group["weights"]["symmetric"] for group in groups(folder))
    model = loaded(folder, quantization_config=transformers.CompressedTensorsConfig(dequantize=dequantize))
    logits = reference_logits(model, quantized_sources.TOKENS)
    assert_close(logits, quantized_sources.expected(name)["logits"], 1e-4)


@pytest.mark.parametrize("name", ["ct_w4a16", "ct_w4a16_asym", "ct_experts", "ct_nvfp4", "ct_fp8"])
def test_the_tensors_of_llm_compressor_come_out_as_they_went_in(name, tmp_path):
    source = quantized_sources.FOLDER / name
    theirs, ours = (load_file(folder / "model.safetensors") for folder in (source, exported(source, tmp_path)))
    assert ours.keys() == {key for key in theirs if not key.endswith(("k_scale", "v_scale"))}
    for key, tensor in ours.items():
        if key.endswith("scale"):  # which are wider now, or have been inverted twice
            torch.testing.assert_close(tensor.float(), theirs[key].float().expand_as(tensor), rtol=2e-7, atol=0)
        else:
            assert torch.equal(tensor.view(torch.uint8), theirs[key].view(torch.uint8))


@pytest.mark.parametrize("name", ["ct_w4a16_asym", "ct_block_fp8"])
def test_runs_of_rows_may_split_words_and_blocks_and_come_in_any_order(name, tmp_path):
    source = quantized_sources.FOLDER / name
    tensor = next(x for key, x in quantized_sources.folded(source).items() if re.search(r"(down|c)_proj.weight", key))
    matrix = CompressedTensorsEncoding().matrix(tensor.name, tensor.format, tensor.shape, "float16", row_parallel=False)
    writer = TensorWriter(tmp_path / "matrix.safetensors", matrix.tensors)
    for rows in (range(21, tensor.shape[0]), range(3), range(3, 21)):
        matrix.write(writer, rows.start, tensor.weight(rows))
    ours, theirs = TensorFile(writer.path), TensorFile(source / "model.safetensors")
    for key in matrix.tensors:
        assert np.array_equal(ours.read(key).astype(np.float64), theirs.read(key).astype(np.float64))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gptq_actorder", "activation order"),
        ("modelopt_awq", "no factors on a matrix's inputs"),
        ("gptq_conv1d", "c_attn is a Conv1D"),
        ("mxfp4", "holds all the experts in one tensor"),
    ],
)
def test_what_its_loaders_would_misread_is_refused(name, message, tmp_path):
    with pytest.raises(TrtkitError, match=message):
        exported(quantized_sources.FOLDER / name, tmp_path)
    assert not list(tmp_path.iterdir())


def test_granites_stacks_are_refused_and_llama_4s_are_split(tmp_path):
    with pytest.raises(TrtkitError, match="holds all the experts in one tensor"):
        exported(save_tiny_model("granitemoe", tmp_path / "granite"), tmp_path)

    any_models.save_tiny_model("llama4_text", source := tmp_path / "llama4")
    ours, wanted = (reference_logits(loaded(folder), TOKENS) for folder in (exported(source, tmp_path), source))
    assert np.median(np.abs(ours - wanted)) < 0.02 * wanted.std()


def test_experts_that_transformers_misreads_are_pointed_out(tmp_path, capsys):
    exported(save_tiny_model("mixtral", tmp_path / "model"), tmp_path, quant="nvfp4")
    assert "misreads routed experts" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gpt_neox", "opt_350m"])
def test_a_head_under_another_name_or_of_another_width_is_loaded(name, tmp_path):
    checkpoint = quantize(save_tiny_model(name, tmp_path / "model"), tmp_path / "checkpoint", layers="all", tp=2)
    stored = Checkpoint(checkpoint)
    expected = plain_logits(stored.spec, whole_weights(stored), TOKENS)
    assert_close(reference_logits(loaded(exported(checkpoint, tmp_path)), TOKENS), expected, 0.02)
