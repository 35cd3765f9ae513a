"""Codes and scales against ModelOpt's own route: load the model, quantize it, and export it in either layout."""

import json

import pytest
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint, export_tensorrt_llm_checkpoint
from safetensors.torch import load_file

from support.stock_modelopt import OLD_MODELOPT, skip_unexportable_experts, stock_quantized
from support.tiny_models import TOKENS, edit_tensors, save_tiny_model
from trtkit.convert.model import open_model
from trtkit.convert.restore import restored_spans
from trtkit.convert.write import write_checkpoint
from trtkit.model.formats import INT4_G64, INT8
from trtkit.model.recipe import Recipe
from trtkit.quantize import calibration, quantize
from trtkit.quantize.modelopt import quantizer_for
from trtkit.storage.modelopt_layout import hf_quant_configs, hf_tensors
from trtkit.storage.source import locate
from trtkit.storage.tensorfile import TensorWriter

pytestmark = pytest.mark.filterwarnings("ignore")

EIGHT_BITS = ["int8", "fp8"]


@pytest.fixture(autouse=True)
def fixed_text(monkeypatch):
    monkeypatch.setattr(calibration, "calibration_windows", lambda *_: [TOKENS])


def assert_same_tensors(found, expected, names, input_scale_tolerance=0.02):
    for name in names:
        ours, theirs = found[name], expected[name]
        if name.endswith(("activation_scaling_factor", "input_scale")):  # ModelOpt calibrates in the model's own type
            assert ours.shape == theirs.shape or ours.numel() == theirs.numel() == 1, name
            assert ours.item() == pytest.approx(theirs.item(), rel=input_scale_tolerance), name
            continue
        if name.endswith("scaling_factor_2"):  # TensorRT-LLM declares [1] where ModelOpt writes a scalar
            theirs = theirs[..., None]
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        assert torch.equal(ours.reshape(-1).view(torch.uint8), theirs.reshape(-1).view(torch.uint8)), name


def assert_equals_stock(source, folder, quant, layers="ffn", tp=1, decoder="llama"):
    # With 4 bits our head has 8, which is a mix.
    patterns = ["*self_attn*", "*lm_head*"][: 2 if quant in EIGHT_BITS else 1] if layers == "all" else []
    model = stock_quantized(source, quant, [TOKENS] if "a4" in quant else [], others=dict.fromkeys(patterns, quant))
    export_tensorrt_llm_checkpoint(
        model, decoder, model.dtype, export_dir=folder / "stock", inference_tensor_parallel=tp
    )

    dtype = str(model.dtype).removeprefix("torch.")
    # The group size is left to the default, which must find 64 where a rank's columns need it.
    ours = quantize(source, folder / "ours", quant=quant.removesuffix("-g64"), layers=layers, tp=tp, dtype=dtype)

    for rank in range(tp):
        found, expected = (load_file(path / f"rank{rank}.safetensors") for path in (ours, folder / "stock"))
        if len(patterns) == 1:
            found, expected = ({k: x for k, x in own.items() if "lm_head" not in k} for own in (found, expected))
        quantized = [name for name in found if found[name].dtype.itemsize == 1 or "scaling_factor" in name]
        assert found.keys() == expected.keys() and len(quantized) >= 4 * model.config.num_hidden_layers
        assert_same_tensors(found, expected, quantized)
    if quant not in EIGHT_BITS and layers == "ffn":
        found, expected = (read(path / "config.json")["quantization"] for path in (ours, folder / "stock"))
        assert [found[key] for key in ("quant_algo", "group_size")] == [expected["quant_algo"], expected["group_size"]]


def read(path):
    return json.loads(path.read_text())


def save_rough_model(name, folder, dtype, **settings):
    """Its values fill their type's precision, and its FFN has a zero row, a tiny row and an outlier."""
    source, generator = save_tiny_model(name, folder, dtype, **settings), torch.Generator().manual_seed(0)
    with edit_tensors(source) as tensors:
        for key, tensor in tensors.items():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 30)
            if ".0.mlp." in key and tensor.ndim == 2 and len(tensor) > 5:
                tensor[3], tensor[4], tensor[5, 6] = 0, tensor[4] / 5000, -900
    return source


@pytest.mark.parametrize("quant", EIGHT_BITS)
@pytest.mark.parametrize(
    ("dtype", "layers", "tp"),
    [(torch.bfloat16, "ffn", 1), (torch.float16, "ffn", 2), (torch.float32, "ffn", 1), (torch.bfloat16, "all", 2)],
)
def test_llama(quant, dtype, layers, tp, tmp_path):
    assert_equals_stock(save_rough_model("llama", tmp_path / "model", dtype), tmp_path, quant, layers, tp)


# Weight-only NVFP4 is compared in the other layout: this exporter gives its gate and up a tensor scale each.
@pytest.mark.parametrize(
    ("quant", "dtype", "layers", "tp"),
    [
        ("int4", torch.bfloat16 if OLD_MODELOPT else torch.float16, "ffn", 1),  # which floors a tiny float16 amax
        ("int4-g64", torch.bfloat16, "all", 2),
        ("nvfp4-w4a4", torch.float32, "ffn", 1),
        ("nvfp4-w4a4", torch.bfloat16, "all", 2),
    ],
)
def test_llama_in_4_bits(quant, dtype, layers, tp, tmp_path):
    assert_equals_stock(save_rough_model("llama", tmp_path / "model", dtype), tmp_path, quant, layers, tp)


@pytest.mark.parametrize("quant", [*EIGHT_BITS, "int4"])
def test_gpt2(quant, tmp_path):
    assert_equals_stock(save_rough_model("gpt2", tmp_path / "model", torch.float32), tmp_path, quant, decoder="gpt")


@pytest.mark.skipif(not transformers.__version__.startswith("4."), reason="ModelOpt cannot export stacked experts")
@pytest.mark.parametrize("quant", ["fp8", "int4", "nvfp4-w4a4"])
def test_mixtral(quant, tmp_path):
    dtype = torch.float32 if "a4" in quant else torch.bfloat16  # bfloat16 would route some tokens elsewhere
    assert_equals_stock(save_rough_model("mixtral", tmp_path / "model", dtype), tmp_path, quant)


def in_hf_layout(checkpoint, path):
    """Its quantized matrices' tensors, and their configs."""
    model = open_model(locate(checkpoint))
    (family, _, spec), recipe, spans, modules = model.description, model.manifest.recipe, [], {}
    for weight in filter(recipe.covers, model.weights.values()):
        for matrix in range(weight.stack_shape[0]):
            for span in restored_spans(weight, matrix, family.spellings(spec, weight, matrix)[0]):
                module, own = f"model.{span.span.module}", recipe.quantized_format_of(weight)
                spans.append(
                    (span, modules.setdefault(module, hf_tensors(f"{module}.weight", own, span.shape, "bfloat16")))
                )
    writer = TensorWriter(path, {name: info for x in modules.values() for name, info in x.tensors.items()})
    for span, tensors in spans:
        for start, rows in span.runs(model, family):
            tensors.write(writer, start, rows)
    return load_file(path), hf_quant_configs({module: x.format for module, x in modules.items()}, [], None)


@pytest.mark.parametrize(
    ("name", "quant"),
    [("llama", "int4"), ("llama", "nvfp4"), ("llama", "nvfp4-w4a4"), ("qwen3_moe", "int4"), ("qwen3_moe", "nvfp4")],
)
def test_hugging_face_layout(name, quant, tmp_path):
    skip_unexportable_experts(name)
    if OLD_MODELOPT and (name, quant) == ("llama", "int4"):
        pytest.skip("this ModelOpt cannot export a dense INT4 model without AWQ's input factors")
    settings = {"moe_intermediate_size": 128} if name == "qwen3_moe" else {}
    source = save_rough_model(name, tmp_path / "model", torch.bfloat16, **settings)
    export_hf_checkpoint(stock_quantized(source, quant, [TOKENS]), export_dir=tmp_path / "stock")

    found, configs = in_hf_layout(quantize(source, tmp_path / "ours", quant=quant), tmp_path / "ours.safetensors")

    expected = load_file(tmp_path / "stock/model.safetensors")
    assert found.keys() == {key for key, x in expected.items() if x.element_size() == 1 or "_scale" in key}
    assert_same_tensors(found, expected, found)
    if not (OLD_MODELOPT and quant == "nvfp4"):  # which it labels as W4A4
        assert_same_configs(configs, tmp_path / "stock")


def assert_same_configs(configs, stock):
    def facts(block):
        """Whether there are input factors is left out, as ModelOpt 0.37 always says so."""
        layers = {name: facts(x) for name, x in block.get("quantized_layers", {}).items()}
        return [block.get(key) for key in ("quant_algo", "group_size", "has_zero_point")], layers

    def groups(block):
        return sorted(json.dumps(x | {"targets": sorted(x["targets"])}, sort_keys=True) for x in block.values())

    assert facts(configs[0]["quantization"]) == facts(read(stock / "hf_quant_config.json")["quantization"])
    in_config = read(stock / "config.json")["quantization_config"]
    assert groups(configs[1].get("config_groups", {})) == groups(in_config.get("config_groups", {}))


@pytest.mark.skipif(OLD_MODELOPT, reason="this ModelOpt cannot export a dense INT4 model without AWQ's input factors")
def test_a_mix_in_both_layouts(tmp_path):
    source = save_rough_model("llama", tmp_path / "model", torch.bfloat16)
    others = {"*layers.0.mlp.down_proj*": "int8", "*layers.1.mlp.down_proj*": "int4-g64"}
    export_hf_checkpoint(stock_quantized(source, "int4", others=others), export_dir=tmp_path / "hf")
    stock = stock_quantized(source, "int4", others=others)
    export_tensorrt_llm_checkpoint(
        stock, "llama", stock.dtype, export_dir=tmp_path / "trt", inference_tensor_parallel=1
    )

    model = open_model(locate(source))
    recipe = Recipe("int4", exceptions={"layers.0.ffn.down": INT8, "layers.1.ffn.down": INT4_G64})
    with quantizer_for(recipe, {}) as quantizer:
        ours = write_checkpoint(model, tmp_path / "ours", model.layout, "auto", quantizer)

    found, configs = in_hf_layout(ours, tmp_path / "ours.safetensors")
    assert_same_tensors(found, load_file(tmp_path / "hf/model.safetensors"), found)
    assert_same_configs(configs, tmp_path / "hf")
    found, expected = (load_file(path / "rank0.safetensors") for path in (ours, tmp_path / "trt"))
    assert_same_tensors(found, expected, [name for name in expected if ".mlp." in name])
    assert read(ours / "config.json")["quantization"]["quant_algo"] == "MIXED_PRECISION"
    found, expected = (read(path / "quant_cfg.json")["quantized_layers"] for path in (ours, tmp_path / "trt"))
    # This exporter declares input factors that it has not written.
    assert found == {name: x | {"pre_quant_scale": False} if "group_size" in x else x for name, x in expected.items()}


@pytest.mark.real_models
@pytest.mark.parametrize("quant", [*EIGHT_BITS, "int4-g64"])
def test_smollm2(quant, tmp_path):
    assert_equals_stock(locate("HuggingFaceTB/SmolLM2-135M-Instruct").folder, tmp_path, quant)
