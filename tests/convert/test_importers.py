"""Other tools' files are read as those tools read them, and refused by name where they are damaged."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support.quantized_sources import FOLDER, copy_source, edit_quantization, expected, folded, probe
from support.tiny_models import edit_config, edit_tensors
from trtkit.convert import convert
from trtkit.convert.huggingface import HuggingFaceModel
from trtkit.convert.importers import QuantizedTensor, patterns
from trtkit.errors import TrtkitError
from trtkit.storage.source import locate

FORMATS = {
    "autoawq": {"int4-g64-asym"},
    "autoround_awq": {"int4-g32-asym"},
    "autoround_gptq": {"int4-g64"},
    "autoround_own": {"int4-g32-asym", "int8-g32"},
    "block_fp8": {"fp8-block16x32"},
    "ct_actorder": {"int4-g32-actorder"},
    "ct_block_fp8": {"fp8-block32x32"},
    "ct_experts": {"int4-g32"},
    "ct_fp8": {"fp8-w8a8"},
    "ct_mixed": {"fp8-channel", "mxfp4", "int8"},
    "ct_nvfp4": {"nvfp4-w4a4"},
    "ct_w4a16": {"int4-g64"},
    "ct_w4a16_asym": {"int4-g32-asym"},
    "ct_w8a8": {"int8"},
    "gptq_actorder": {"int4-g32-asym-actorder"},
    "gptq_conv1d": {"int4-g64"},
    "gptq_v2_mixed": {"int4-g64-asym", "int8-g32-asym"},
    "modelopt_awq": {"int4-g64", "int4-g64-awq"},
    "modelopt_block_fp8": {"fp8-block16x16"},
    "modelopt_fp8": {"fp8-w8a8"},
    "modelopt_int8": {"int8"},
    "modelopt_mixed": {"int8", "int4-g64"},
    "modelopt_nvfp4": {"nvfp4-w4a4"},
    "modelopt_nvfp4_stacks": {"nvfp4"},
    "modelopt_smoothquant": {"int8-awq"},
    "mxfp4": {"mxfp4"},
}
LAYER = "model.layers.0"
DOWN, QUERY, KEY = f"{LAYER}.mlp.down_proj", f"{LAYER}.self_attn.q_proj", f"{LAYER}.self_attn.k_proj"


def quantized(folder):
    return {name: tensor for name, tensor in folded(folder).items() if isinstance(tensor, QuantizedTensor)}


def assert_reads_as(folder, name):
    matrices, theirs = quantized(folder), expected(name)
    assert matrices.keys() == theirs.keys() - {"logits"}
    for key, tensor in matrices.items():
        np.testing.assert_allclose(tensor.read() @ probe(tensor.shape[-1]), theirs[key].ravel(), rtol=0, atol=2e-6)
    return matrices


def assert_refused(source, message):
    with pytest.raises(TrtkitError, match=re.escape(message)):
        convert(source, source.parent / "checkpoint")
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize("name", FORMATS)
def test_every_matrix_has_the_values_that_its_tool_gives_it(name):
    matrices = assert_reads_as(FOLDER / name, name)
    assert {tensor.format.name for tensor in matrices.values()} == FORMATS[name]
    for tensor in matrices.values():
        # Runs that cut words, blocks and stacks.
        whole = tensor.read()
        runs = [tensor.read(range(start, min(start + 13, len(whole)))) for start in range(0, len(whole), 13)]
        assert np.array_equal(np.concatenate(runs), whole)


def test_input_scales_multiply_where_compressed_tensors_divides():
    # Both tools calibrated the same model on the same tokens.
    for kind in ("fp8", "nvfp4"):
        ours, theirs = (quantized(FOLDER / f"{tool}_{kind}")[f"{QUERY}.weight"] for tool in ("modelopt", "ct"))
        assert theirs.input_scale == pytest.approx(ours.input_scale, rel=0.01)


def _only_its_own_config(source):
    edit_config(source, remove=["quantization_config"])


def _as_pickle(source):
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()


def _with_zero_biases(source):
    with edit_tensors(source) as tensors:
        scales = [(name, tensor) for name, tensor in tensors.items() if name.endswith(".scales")]
        tensors |= {name.replace(".scales", ".bias"): torch.zeros_like(tensor[0]) for name, tensor in scales}


def _with_zero_points(source):
    with edit_tensors(source) as tensors:
        tensors[f"{DOWN}.weight_zero_point"] = torch.zeros(64, 2, dtype=torch.int8)


def _without_group_index(source):
    with edit_tensors(source) as tensors:
        del tensors[f"{DOWN}.g_idx"]


def _as_autofp8(source):
    config = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    edit_config(source, quantization_config=config)


def _under_its_old_key(source):
    config = json.loads((source / "config.json").read_text())["quantization_config"]
    edit_config(source, remove=["quantization_config"], compression_config=config)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gptq_actorder", _only_its_own_config),
        ("modelopt_awq", _only_its_own_config),
        ("modelopt_mixed", lambda source: (source / "hf_quant_config.json").unlink()),
        ("gptq_actorder", _as_pickle),
        ("modelopt_nvfp4", _as_pickle),
        ("gptq_actorder", _with_zero_biases),
        ("ct_w4a16", _with_zero_points),
        ("autoround_gptq", _without_group_index),
        ("modelopt_fp8", _as_autofp8),
        ("ct_w8a8", _under_its_old_key),
    ],
)
def test_the_files_of_older_releases_read_alike(name, change, tmp_path):
    change(source := copy_source(name, tmp_path))
    assert_reads_as(source, name)
    assert HuggingFaceModel(locate(source)).recipe == HuggingFaceModel(locate(FOLDER / name)).recipe


def _first(value):
    def change(tensor):
        changed = tensor.float() if tensor.dtype == torch.float8_e4m3fn else tensor.clone()
        changed.view(-1)[0] = value
        return changed.to(tensor.dtype)

    return change


NAN, INFINITY = _first(float("nan")), _first(float("inf"))


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("modelopt_fp8", "weight_scale", None, "which its ModelOpt FP8 config calls for"),
        ("modelopt_fp8", "weight_scale", _first(0), "holds a scale of zero"),
        ("modelopt_fp8", "input_scale", NAN, "holds NaN or infinite"),
        ("modelopt_fp8", "weight", NAN, "holds NaN"),
        ("modelopt_fp8", "weight", torch.Tensor.bfloat16, "holds bfloat16, not float8_e4m3fn"),
        ("modelopt_smoothquant", "weight_scale", _first(-1), "holds a negative scale"),
        ("modelopt_nvfp4", "weight_scale", _first(-1), "holds a negative scale"),
        ("modelopt_nvfp4", "weight_scale", torch.Tensor.float, "holds float32, not float8_e4m3fn"),
        ("modelopt_nvfp4", "weight_scale_2", None, "lacks the tensor"),
        ("modelopt_awq", "pre_quant_scale", lambda x: x[:-1], "has shape [127], not [128]"),
        ("modelopt_awq", "weight_scale", lambda x: x.T, "has shape [2, 64], not [64, 2]"),
        ("block_fp8", "weight_scale_inv", INFINITY, "holds NaN or infinite"),
        ("block_fp8", "weight_scale_inv", None, "lacks the tensor"),
        ("ct_w4a16", "weight_packed", None, "lacks the tensor"),
        ("ct_w4a16", "weight_packed", lambda x: x[:, :-1], "which is not 64 x 128 codes of 4 bits"),
        ("ct_w4a16", "weight_scale", NAN, "holds NaN or infinite"),
        ("ct_nvfp4", "weight_global_scale", _first(0), "holds a scale of zero"),
        ("ct_nvfp4", "input_global_scale", None, "lacks the tensor"),
        ("ct_actorder", "weight_g_idx", None, "lacks the tensor"),
        ("ct_actorder", "weight_g_idx", _first(-1), "holds the group -1, and its groups are 0 to 3"),
        ("gptq_actorder", "g_idx", _first(4), "holds the group 4, and its groups are 0 to 3"),
        ("gptq_actorder", "g_idx", torch.zeros_like, "groups that do not have 32 inputs each"),
        ("gptq_actorder", "qzeros", None, "lacks the tensor"),
        ("gptq_actorder", "qweight", torch.Tensor.flatten, "is no matrix"),
        ("autoround_gptq", "qzeros", _first(0), "is not that of symmetric codes"),
        ("autoround_gptq", "g_idx", lambda x: x.flip(0), "desc_act is not set"),
        ("autoawq", "scales", lambda x: x[:1], "has shape [1, 64], not [2, 64]"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(name, suffix, change, message, tmp_path):
    source, key = copy_source(name, tmp_path), f"{DOWN}.{suffix}"
    with edit_tensors(source) as tensors:
        tensor = tensors.pop(key)
        if change:
            tensors[key] = change(tensor).contiguous()
    assert_refused(source, key)
    assert_refused(source, message)


@pytest.mark.parametrize(
    ("name", "key", "tensor", "message"),
    [
        ("ct_mixed", f"{LAYER}.mlp.up_proj.weight_scale", torch.full((64, 1), 255, dtype=torch.uint8), "holds NaN"),
        ("ct_w4a16", f"{DOWN}.weight_zero_point", torch.ones(64, 2, dtype=torch.int8), "said to be symmetric"),
        ("ct_w4a16", f"{DOWN}.weight_g_idx", torch.arange(128, dtype=torch.int32) % 2, "actorder is not"),
        ("ct_w4a16", f"{DOWN}.rotation", torch.ones(4), "has no place"),
        ("gptq_actorder", f"{DOWN}.weight", torch.ones(64, 128), "is there twice"),
        ("gptq_actorder", f"{DOWN}.bias", torch.ones(64), "has no place"),
    ],
)
def test_a_tensor_that_does_not_belong_is_refused_by_name(name, key, tensor, message, tmp_path):
    with edit_tensors(source := copy_source(name, tmp_path)) as tensors:
        tensors[key] = tensor
    assert_refused(source, key)
    assert_refused(source, message)


def _set(**settings):
    return lambda config: config.update(settings)


def _weights(**settings):
    return lambda config: config["config_groups"]["group_0"]["weights"].update(settings)


def _targets(*targets):
    return lambda config: config["config_groups"]["group_0"].update(targets=targets)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq_actorder", _set(bits=3), "only integers of 4 and 8 bits"),
        ("gptq_actorder", _set(bits=8), "scales has shape"),
        ("gptq_actorder", _set(group_size=64), "scales has shape"),
        ("gptq_actorder", _set(sym=True), "qzeros is not that of symmetric codes"),
        ("gptq_actorder", _set(checkpoint_format="marlin"), 'checkpoint_format is "marlin"'),
        ("gptq_actorder", _set(pack_dtype="int16"), 'pack_dtype is "int16"'),
        ("gptq_actorder", _set(rotation="hadamard"), "sets rotation"),
        ("gptq_actorder", _set(dynamic={"-:.*down": {}}), f"{DOWN} is quantized, and the config leaves it out"),
        ("gptq_actorder", _set(dynamic={".*down": {"adapter": {"rank": 8}}}), "sets adapter"),
        ("autoround_gptq", _set(checkpoint_format="gptq_v2"), "symmetric codes in the format gptq_v2"),
        ("autoround_own", _set(data_type="mx_fp"), 'data_type is "mx_fp"'),
        ("autoawq", _set(version="gemv"), 'version is "gemv"'),
        ("autoawq", _set(modules_to_not_convert=["down_proj"]), f"{DOWN} is quantized, and the config leaves it out"),
        ("autoawq", _set(modules_to_not_convert="mlp"), "must be a list of names"),
        ("block_fp8", _set(fmt="e5m2"), 'fmt is "e5m2"'),
        ("block_fp8", _set(weight_block_size=[128, 128]), "weight_scale_inv has shape"),
        ("block_fp8", _set(weight_block_size=[10**12, 32]), "two whole numbers of at most 4096"),
        ("gptq_actorder", _set(format="gptq_v2"), 'format is "gptq_v2"'),
        ("modelopt_fp8", _set(weight_format={"element": "int3", "group_size": 0, "group_rows": 1}), "describes no"),
        ("modelopt_nvfp4", _set(quant_algo="NVFP4_SVD"), 'quant_algo is "NVFP4_SVD"'),
        ("modelopt_nvfp4", _set(quant_algo="FP8"), "holds uint8, not float8_e4m3fn"),
        ("modelopt_nvfp4", _set(exclude_modules=["*.mlp.down*"]), f"{DOWN} is quantized, and the config leaves it"),
        ("modelopt_awq", _set(has_zero_point=True), "has_zero_point is true"),
        ("modelopt_mixed", lambda x: x["quantized_layers"].pop(DOWN), f"{DOWN} is quantized, and the config gives"),
        ("ct_w4a16", _set(transform_config={"config_groups": {"R1": {}}}), "sets transform_config"),
        ("ct_w4a16", _set(sparsity_config={"format": "sparse-24-bitmask"}), 'format is "sparse-24-bitmask"'),
        ("ct_w4a16", _set(format="marlin-24"), 'format is "marlin-24"'),
        ("ct_w4a16", _set(ignore=["re:.*down_proj"]), f"{DOWN} is quantized, and the config leaves it out"),
        ("ct_w4a16", _set(ignore=["re:("]), "bad regular expression"),
        ("ct_w4a16", _set(ignore=["re:(?:(?:.|..)+)+(?<!.)"]), "takes too long"),
        ("ct_w4a16", _weights(symmetric=False), "weight_zero_point, which its compressed-tensors config calls for"),
        ("ct_w4a16", _weights(num_bits=8), "codes of 8 bits"),
        ("ct_w4a16", _weights(strategy="channel"), "does not go with the strategy channel"),
        ("ct_w4a16", _weights(codebook="nf4"), "sets codebook"),
        ("ct_w4a16", _targets("re:.*self_attn"), "no config group has it among its targets"),
        ("ct_w4a16", _targets("Linear", "model.embed_tokens"), "model.embed_tokens is not quantized"),
    ],
)
def test_a_config_that_is_not_understood_or_not_true_is_refused(name, change, message, tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.2)
    edit_quantization(source := copy_source(name, tmp_path), change)
    assert_refused(source, message)


@pytest.mark.parametrize(("name", "suffix"), [("modelopt_awq", "pre_quant_scale"), ("modelopt_fp8", "input_scale")])
def test_a_layer_that_lacks_what_the_others_have_is_refused(name, suffix, tmp_path):
    edit_config(source := copy_source(name, tmp_path), num_hidden_layers=2)
    with edit_tensors(source) as tensors:
        tensors |= {key.replace(LAYER, "model.layers.1"): x.clone() for key, x in tensors.items() if LAYER in key}
        del tensors[f"{DOWN}.{suffix}"]
    assert_refused(source, f"lacks the tensor {DOWN}.{suffix}, which its other layers have")


def test_two_configs_must_agree(tmp_path):
    source = copy_source("gptq_actorder", tmp_path)
    (source / "quantize_config.json").write_text('{"bits": 4, "checkpoint_format": "gptq_v2"}')
    assert_refused(source, "checkpoint_format is gptq in config.json, and gptq_v2 in")


def test_floats_under_a_config_of_codes_are_refused(tmp_path):
    source = copy_source("autoawq", tmp_path)
    with edit_tensors(source) as tensors:
        for name in [name for name in tensors if ".mlp." in name]:
            del tensors[name]
    assert_refused(source, "already quantized (AWQ), and none of its tensors is")


@pytest.mark.parametrize(
    ("name", "remark"),
    [
        ("ct_w8a8", "activations to INT8"),
        ("modelopt_fp8", "its KV cache"),
        ("block_fp8", "activations to FP8"),
        ("ct_nvfp4", None),
    ],
)
def test_rounding_that_is_not_simulated_is_named_once(name, remark, tmp_path, capsys):
    source = locate(copy_source(name, tmp_path))
    HuggingFaceModel(source), HuggingFaceModel(source)
    assert re.findall(r"also quantizes (.*?)\. ", capsys.readouterr().err) == [remark] * bool(remark)


def _qkv(source):
    model = HuggingFaceModel(locate(source))
    names = [f"{LAYER}.self_attn.{matrix}_proj.weight" for matrix in "qkv"]
    fused = np.concatenate([folded(source)[name].read().astype(np.float32) for name in names])
    weight = model.block("layers.0.qkv", range(len(fused)))
    assert np.array_equal(weight.dequantized(), fused)
    return weight


def test_fused_matrices_keep_their_own_scales_and_take_the_largest_input_scale(tmp_path):
    with edit_tensors(source := copy_source("modelopt_fp8", tmp_path)) as tensors:
        tensors[f"{KEY}.input_scale"] = torch.tensor(4.0)
    weight = _qkv(source)
    assert (weight.format.name, len(set(weight.scales)), weight.input_scale) == ("fp8-channel-w8a8", 3, 4.0)


def test_fused_matrices_in_other_groups_get_a_format_that_holds_both(tmp_path):
    source = copy_source("autoround_gptq", tmp_path)
    edit_quantization(source, _set(dynamic={".*k_proj": {"group_size": 32, "sym": False}}))
    other = load_file(FOLDER / "autoround_own" / "model.safetensors")
    with edit_tensors(source) as tensors:
        del tensors[f"{KEY}.g_idx"]
        tensors |= {name: tensor for name, tensor in other.items() if name.startswith(KEY)}
    assert _qkv(source).format.name == "int4-g32-asym"


def test_fused_matrices_in_other_orders_are_dequantized_and_the_rest_are_not(tmp_path, capsys):
    with edit_tensors(source := copy_source("gptq_actorder", tmp_path)) as tensors:
        tensors[f"{KEY}.g_idx"] = tensors[f"{KEY}.g_idx"].flip(0)
    assert not _qkv(source).format.quantized
    assert "layers.0.qkv run as one, and were not quantized alike" in capsys.readouterr().err
    assert set(HuggingFaceModel(locate(source)).recipe.kept) == {"layers.0.qkv", "head"}
