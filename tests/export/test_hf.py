import json
from fnmatch import fnmatchcase

import modelopt
import pytest
import torch
from modelopt.torch.export import export_hf_checkpoint
from safetensors.torch import load_file

from support.stock_modelopt import stock_quantized
from support.tiny_models import (
    TOKENS,
    assert_close,
    edit_config,
    edit_tensors,
    reference_logits,
    reference_model,
    save_tiny_model,
)
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.export import export_hf
from trtkit.quantize import quantize
from trtkit.tune import calibration

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def fixed_text(monkeypatch):
    monkeypatch.setattr(calibration, "calibration_windows", lambda *_: [TOKENS])


def read(folder, name):
    return json.loads((folder / name).read_text())


@pytest.mark.skipif(modelopt.__version__.startswith("0.37"), reason="this ModelOpt labels INT8 weight-only as W8A8")
@pytest.mark.parametrize("quant", ["int8", "fp8-w8a8"])
@pytest.mark.parametrize("name", ["llama", "llama3", "mixtral", "qwen3_moe"])
def test_the_export_equals_modelopts_own(name, quant, tmp_path):
    source, generator = save_tiny_model(name, tmp_path / "model"), torch.Generator().manual_seed(0)
    with edit_tensors(source) as tensors:
        for tensor in tensors.values():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 10)
    export_hf_checkpoint(stock_quantized(source, quant, [TOKENS]), export_dir=tmp_path / "stock")
    folders = export_hf(source, tmp_path / "ours", quant=quant), tmp_path / "stock"

    ours, stock = (load_file(folder / "model.safetensors") for folder in folders)
    assert {k: (x.shape, x.dtype) for k, x in ours.items()} == {k: (x.shape, x.dtype) for k, x in stock.items()}
    assert any(x.element_size() == 1 for x in ours.values())
    if quant == "int8":
        assert [key for key in ours if not torch.equal(ours[key], stock[key])] == []

    modules = ["lm_head", *(key.removesuffix(".weight") for key, x in ours.items() if x.ndim == 2)]
    meanings = []
    for folder in folders:
        block, config = read(folder, "hf_quant_config.json")["quantization"], read(folder, "config.json")
        patterns, config = block.pop("exclude_modules"), config["quantization_config"]
        assert config.pop("ignore") == patterns
        meanings.append((block, config, [x for x in modules if any(fnmatchcase(x, pattern) for pattern in patterns)]))
    assert meanings[0] == meanings[1]


@pytest.mark.parametrize(
    ("name", "quant", "layers"),
    [
        ("llama3", "int8", "all"),
        ("llama3", "none", None),
        ("mistral", "fp8", "all"),
        ("mixtral", "int8", "ffn"),
        ("qwen2", "int8", "ffn"),
        ("qwen2", "fp8-w8a8", "all"),
        ("qwen3", "int8", "all"),
        ("qwen2_moe", "int8", "ffn"),
        ("qwen3_moe", "fp8-w8a8", "ffn"),
        ("gemma3", "int8", "ffn"),
        ("gemma3_multimodal", "int8", "ffn"),
        ("phi3_longrope", "fp8-w8a8", "all"),
        ("deepseek_v3", "int8", "ffn"),
    ],
)
def test_an_export_holds_the_checkpoints_model(name, quant, layers, trtllm, tmp_path):
    """In float32, where widening rounds nothing."""
    from tensorrt_llm.weights import exported_model

    source, output, options = (
        save_tiny_model(name, tmp_path / "model"),
        tmp_path / "split",
        {"tp": 2, "dtype": "float32"},
    )
    if quant == "none":
        checkpoint = convert(source, output, **options)
    else:
        checkpoint = quantize(source, output, quant=quant, layers=layers, **options)
    exported = export_hf(checkpoint, tmp_path / "exported")

    assert_close(exported_model(exported)(TOKENS), reference_logits(reference_model(source, checkpoint), TOKENS))
    assert (exported / "hf_quant_config.json").exists() == (quant in ("int8", "fp8-w8a8"))


def test_the_config_is_spelled_for_the_transformers_that_tensorrt_llm_pins(tmp_path):
    source, scaling = save_tiny_model("qwen3_moe", tmp_path / "model"), {"rope_type": "linear", "factor": 2.0}
    old_names = ("rope_theta", "rope_scaling", "num_experts")
    edit_config(source, old_names, rope_parameters=scaling | {"rope_theta": 777.0}, num_local_experts=4)
    config = read(export_hf(source, tmp_path / "exported", quant="none"), "config.json")
    assert [config[name] for name in old_names] == [777.0, scaling, 4] and config["torch_dtype"] == "bfloat16"


def test_an_export_names_no_code_to_run(tmp_path):
    """TensorRT-LLM reads the config with trust_remote_code on, whatever it is told."""
    edit_config(save_tiny_model("llama", tmp_path / "model"), auto_map={"AutoConfig": "someone/repo--code.Config"})
    assert "auto_map" not in read(export_hf(tmp_path / "model", tmp_path / "exported", quant="none"), "config.json")


@pytest.mark.parametrize(
    ("name", "settings", "options", "message"),
    [
        ("llama", {"mlp_bias": True}, {}, "drops the bias.*ffn.gate.*fp8-w8a8"),
        ("qwen2", {}, {"layers": "all"}, "drops the bias.*qkv.*--layers ffn"),
        ("llama", {"hidden_act": "relu"}, {}, "activation"),
        ("phi3", {}, {}, "Phi-3"),
        ("gpt2", {}, {"quant": "none"}, "has no gpt2 model"),
        ("deepseek_v3", {}, {"layers": "all"}, "latent"),
    ],
)
def test_what_the_pytorch_backend_would_get_wrong_is_refused(name, settings, options, message, tmp_path):
    with pytest.raises(TrtkitError, match=message):
        export_hf(save_tiny_model(name, tmp_path / "model", **settings), tmp_path / "exported", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_only_an_earlier_export_is_replaced(tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    export_hf(source, tmp_path / "exported")
    assert not (export_hf(source, tmp_path / "exported", quant="none") / "hf_quant_config.json").exists()
    with pytest.raises(TrtkitError, match="being read"):
        export_hf(source, source)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["exported", "model"]
