"""Models without a family through the pipeline, against ModelOpt's own exporter and transformers."""

import json
import shutil
from fnmatch import fnmatchcase
from functools import cache

import modelopt
import modelopt.torch.quantization as mtq
import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from modelopt.torch.export import export_hf_checkpoint
from safetensors.torch import load_file
from typer.testing import CliRunner

from support import quantized_sources, tiny_models
from support.any_models import from_pretrained, sample_windows, save_tiny_model
from support.stock_modelopt import QUANTIZERS
from support.tiny_models import edit_config, edit_tensors
from trtkit.build.recipes import chosen_recipe
from trtkit.cli import app
from trtkit.convert import convert
from trtkit.convert.hf_layout import files
from trtkit.convert.hf_layout.encoding import exclusion_patterns
from trtkit.convert.model import open_model
from trtkit.convert.module_tree.paged import PagedNetwork
from trtkit.errors import TrtkitError
from trtkit.inspection import inspect, render
from trtkit.model import row_runs
from trtkit.quantize import checkpoint_for, quantize
from trtkit.storage.manifest import read_manifest
from trtkit.storage.source import locate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# Earlier releases have other modules for experts, or lack these models.
current = pytest.mark.skipif(
    modelopt.__version__ < "0.49" or "gemma4_text" not in transformers.CONFIG_MAPPING, reason="needs current releases"
)
TOKENS = sample_windows(1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: save_tiny_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def copied(saved, tmp_path):
    return lambda kind: shutil.copytree(saved(kind), tmp_path / "model")


def read(folder, name):
    return json.loads((folder / name).read_text())


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def same_bytes(one, other):
    alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return alike and torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (one, other)))


def logits(folder, tokens=TOKENS):
    with torch.no_grad():
        return PagedNetwork(open_model(locate(folder)).tree_weights()).network(input_ids=tokens).logits


def stock_export(source, quant, output):
    settings = {"default": {"enable": False}}
    for block in ("mlp", "experts", "feed_forward"):
        settings[f"*{block}*weight_quantizer*"] = dict(QUANTIZERS[quant]["weight"])
    settings |= {pattern: {"enable": False} for pattern in ("*router*", "*.gate.*", "*shared_expert_gate*")}
    model = mtq.quantize(from_pretrained(source, torch.bfloat16), {"quant_cfg": settings, "algorithm": "max"})
    export_hf_checkpoint(model, export_dir=output)
    return output


@pytest.mark.parametrize(
    ("kind", "quant"),
    [
        ("starcoder2", "int8"),
        pytest.param("starcoder2", "nvfp4", marks=current),
        pytest.param("gemma4_text", "int8", marks=current),  # stacked experts, which are split
        pytest.param("granitemoehybrid", "int8", marks=current),  # the same under other names, and Mamba layers
        pytest.param("gpt_oss", "fp8", marks=current),  # stacks that stay, with one scale
        pytest.param("gpt_oss", "nvfp4", marks=current),
        pytest.param("openai-gpt", "int8", marks=current),  # Conv1D
    ],
)
def test_the_checkpoint_equals_modelopts_export(kind, quant, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(row_runs, "RUN_ELEMENTS", 128 * 80)  # several runs a matrix, one of them across gate and up
    folders = (
        quantize(saved(kind), tmp_path / "ours", quant=quant),
        stock_export(saved(kind), quant, tmp_path / "stock"),
    )
    ours, stock = map(tensors_in, folders)
    # ModelOpt transposes even the Conv1D weights that it leaves as floats, which transformers then cannot load.
    stock |= {x: stock[x].T for x in stock if kind == "openai-gpt" and ".attn." in x and stock[x].ndim == 2}
    assert ours.keys() == stock.keys()
    assert [name for name in ours if not same_bytes(ours[name], stock[name])] == []

    modules = {"lm_head"} | {x.removesuffix(".weight") for x in ours if x.endswith(".weight") and ours[x].ndim > 1}
    blocks = [read(folder, "hf_quant_config.json")["quantization"] for folder in folders]
    patterns = [block.pop("exclude_modules") for block in blocks]
    own, theirs = ({x for x in modules if any(fnmatchcase(x, one) for one in listed)} for listed in patterns)
    blocks[1]["quant_algo"] = blocks[1]["quant_algo"].replace("W8A8_SQ_PER_CHANNEL", "W8A16")  # 0.37 mislabels it
    assert blocks[0] == blocks[1]
    floats = {x for x in modules if x == "lm_head" or ours[f"{x}.weight"].element_size() > 1}
    assert theirs <= own == floats


@pytest.mark.parametrize(
    ("kind", "quant", "error"),
    [("gpt_oss", "int4", 0.13), ("granitemoehybrid", "nvfp4", 0.11), ("openai-gpt", "int8", 0.01)],
)
def test_shards_open_again_with_their_codes(kind, quant, error, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_SHARD_BYTES", 200_000)
    monkeypatch.setattr(row_runs, "RUN_ELEMENTS", 128 * 80)
    folder = quantize(saved(kind), tmp_path / "out", quant=quant, layers="all")
    index, shards = read(folder, "model.safetensors.index.json"), sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2
    assert index["weight_map"] == {name: shard.name for shard in shards for name in load_file(shard)}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors_in(folder).values())

    source, opened = tensors_in(saved(kind)), open_model(locate(folder))
    assert opened.weights == open_model(locate(saved(kind))).weights
    for name, tensor in source.items():
        weight, back = opened.weights.get(name), opened.tree.read(name)
        if weight and weight.role in ("ffn", "attention"):
            assert opened.block(name, range(8), 0).format.name == quant
            assert 0 < (back - tensor.float()).norm() < error * tensor.float().norm()
        else:
            assert same_bytes(back, tensor)
    again = tensors_in(convert(folder, tmp_path / "again"))
    assert all(same_bytes(again[name], tensor) for name, tensor in tensors_in(folder).items())


@current
def test_towers_and_draft_heads_are_carried_over_and_no_code_is(copied, tmp_path):
    source, foreign_code = copied("qwen3_vl_moe"), {"auto_map": {"AutoProcessor": "someone/else--code.Processor"}}
    (source / "preprocessor_config.json").write_text(json.dumps({"patch_size": 16} | foreign_code))
    (source / "code.py").write_text("raise SystemExit")
    edit_config(source, **foreign_code)
    with edit_tensors(source) as tensors:
        tensors |= {"mtp.fc.weight": torch.randn(8, 16), "mtp.steps": torch.tensor(3)}
    folder = quantize(source, tmp_path / "out", layers="all", dtype="float16")

    ours, patterns = tensors_in(folder), read(folder, "hf_quant_config.json")["quantization"]["exclude_modules"]
    carried = {name: x for name, x in tensors_in(source).items() if ".visual." in name or name.startswith("mtp.")}
    assert len(carried) > 2
    assert all(same_bytes(ours[name], tensor) for name, tensor in carried.items())
    assert all(any(fnmatchcase(name, pattern) for pattern in patterns) for name in carried)
    assert read(folder, "preprocessor_config.json") == {"patch_size": 16}
    assert "auto_map" not in read(folder, "config.json")
    assert not list(folder.glob("*.py"))


def test_a_float_checkpoint_is_a_hugging_face_model(saved, tmp_path):
    folder = convert(saved("persimmon"), tmp_path / "out", dtype="float32")
    assert {tensor.dtype for tensor in tensors_in(folder).values()} == {torch.float32}
    assert torch.equal(*(from_pretrained(x)(TOKENS).logits for x in (folder, saved("persimmon"))))


def test_an_adapter_is_merged_as_peft_applies_it(saved, tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(from_pretrained(saved("persimmon")), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    folder = convert(saved("persimmon"), tmp_path / "out", dtype="float32", lora=tmp_path / "adapter")
    torch.testing.assert_close(logits(folder), adapted(TOKENS).logits.detach(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["ct_w4a16_asym", "mxfp4", "modelopt_nvfp4_stacks"])
def test_another_tools_codes_are_kept(name, tmp_path):
    source, tokens = quantized_sources.FOLDER / name, torch.tensor([quantized_sources.TOKENS])
    folder = convert(source, tmp_path / "out")
    assert read_manifest(folder).recipe == chosen_recipe(locate(source), None, None)
    assert read_manifest(folder).recipe.format.bits == 4
    expected = quantized_sources.expected(name)["logits"]
    np.testing.assert_allclose(logits(folder, tokens)[0], expected.squeeze(), rtol=0, atol=0.02 * expected.std())
    with pytest.raises(TrtkitError, match="rounding twice"):
        quantize(source, tmp_path / "twice")
    with checkpoint_for(source, chosen_recipe(locate(source), "none", None), beside=tmp_path / "x") as floats:
        assert all(tensor.element_size() > 1 for tensor in tensors_in(floats).values())


@pytest.mark.parametrize(
    ("quant", "element_size", "ending"),
    [("fp8", 2, "all its weights are stored as bfloat16"), ("int8", 1, "ffn layers")],
)
def test_an_export_says_what_its_files_hold_and_how_to_serve_it(quant, element_size, ending, saved, tmp_path):
    words = ["export", "hf", saved("exaone4"), "-o", tmp_path / "out", "--quant", quant, "--tp", 2]
    printed = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout
    assert min(tensor.element_size() for tensor in tensors_in(tmp_path / "out").values()) == element_size
    assert f"{ending}\n" in printed and f"trtllm-serve {tmp_path / 'out'} --tp_size=2" in printed
    assert ("quantization_config" in read(tmp_path / "out", "config.json")) == (element_size == 1)


def test_a_setting_that_its_family_lacks_is_left_to_transformers(tmp_path, capsys):
    source = tiny_models.save_tiny_model("llama", tmp_path / "model", hidden_act="relu2")
    folder = convert(source, tmp_path / "out", dtype="float32")
    assert 'does not implement hidden_act = "relu2"' in capsys.readouterr().err
    tokens = TOKENS % 32
    expected = tiny_models.reference_model(source)(tokens).logits
    torch.testing.assert_close(logits(folder, tokens), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "sliu"}, 'hidden_act is "sliu", and it must be one of'),
        ({"hidden_act": 3}, "hidden_act is 3"),
        ({"num_hidden_layers": "two"}, "must be a whole number"),
        ({"num_key_value_heads": 3}, "cannot share 3 KV heads"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "code.Mine"}}, "needs the Python code in its own folder"),
        ({"model_type": "unheard_of"}, "has no unheard_of model"),
        ({"model_type": "distilbert", "architectures": []}, "not a decoder-only"),
    ],
)
def test_a_config_that_nothing_can_run_is_refused(changes, message, tmp_path):
    source = tiny_models.save_tiny_model("llama", tmp_path / "model")
    edit_config(source, **changes)
    (source / "code.py").write_text("raise SystemExit")
    with pytest.raises(TrtkitError, match=message):
        convert(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("persimmon", {"kv_cache": "fp8"}, "needs no calibration"),
        ("persimmon", {"tp": 3}, "columns of .* do not divide"),
        ("persimmon", {"ep": 2}, "this model has none"),
        ("persimmon", {"pp": 9}, "more than the model's 4 layers"),
        ("mamba", {}, "no FFN .* --layers all"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(kind, options, message, saved, tmp_path):
    with pytest.raises(TrtkitError, match=message):
        quantize(saved(kind), tmp_path / "out", **options)


def test_a_weight_that_is_not_finite_is_named(copied, tmp_path):
    with edit_tensors(source := copied("gpt_oss")) as tensors:
        tensors["model.layers.1.mlp.experts.down_proj"][2, 5, 7] = torch.nan
    with pytest.raises(TrtkitError, match=r"layers\.1\.mlp\.experts\.down_proj holds NaN"):
        quantize(source, tmp_path / "out", quant="fp8")
    assert not (tmp_path / "out").exists()


def test_inspect_counts_by_role_and_lists_what_is_unknown(saved, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(saved("mamba") / "config.json", tmp_path / "bare")
    checkpoint = quantize(saved("mamba"), tmp_path / "out", layers="all")
    bare, whole, stored = map(inspect, (tmp_path / "bare", saved("mamba"), checkpoint))
    assert bare.role_parameters == whole.role_parameters == stored.role_parameters
    assert sum(bare.role_parameters.values()) == bare.parameters == from_pretrained(saved("mamba")).num_parameters()
    on_disk = sum(tensor.nbytes for tensor in tensors_in(checkpoint).values())
    assert bare.weight_bytes["8-bit all"] == stored.weight_bytes["as stored"] == on_disk
    assert "backbone.layers.*.mixer.x_proj.weight (4), left in floating point" in render(whole)
    assert "no family for the model type mamba" in whole.obstacles["native"]
    with pytest.raises(TrtkitError, match="cannot size the KV cache"):
        inspect(saved("mamba"), gpu="h100", seq_len=100)


@given(st.dictionaries(st.tuples(*[st.sampled_from(["1", "10", "mlp", "mlp_gate"])] * 3).map(".".join), st.booleans()))
def test_exclusions_match_the_float_modules_and_no_other(is_quantized):
    floats = {module for module, own in is_quantized.items() if not own}
    patterns = exclusion_patterns(floats, is_quantized.keys() - floats)
    assert {module for module in is_quantized if any(fnmatchcase(module, x) for x in patterns)} == floats
