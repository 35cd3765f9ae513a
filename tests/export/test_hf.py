import json
from fnmatch import fnmatchcase

import modelopt
import pytest
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from safetensors.torch import load_file

from support.stock_modelopt import OLD_MODELOPT, skip_unexportable_experts, stock_quantized
from support.tiny_models import (
    TOKENS,
    WINDOW,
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
from trtkit.quantize import calibration, quantize

pytestmark = pytest.mark.filterwarnings("ignore")
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}


@pytest.fixture(autouse=True)
def fixed_text(monkeypatch):
    monkeypatch.setattr(calibration, "calibration_windows", lambda *_: [TOKENS])


def saved(name, tmp_path, **settings):
    """With the sizes that the backend's kernels for Qwen3 and for latent attention are limited to."""
    sizes = {"qwen3": {"head_dim": 64}, "deepseek": {"kv_lora_rank": 512, "qk_rope_head_dim": 64}}
    return save_tiny_model(name, tmp_path / "model", **sizes.get(name.partition("_")[0], {}) | settings)


def read(folder, name):
    return json.loads((folder / name).read_text())


@pytest.mark.skipif(modelopt.__version__.startswith("0.37"), reason="this ModelOpt labels INT8 weight-only as W8A8")
@pytest.mark.parametrize("quant", ["int8", "fp8-w8a8"])
@pytest.mark.parametrize("name", ["llama", "llama3", "mixtral", "qwen3_moe"])
def test_the_export_equals_modelopts_own(name, quant, tmp_path):
    skip_unexportable_experts(name)
    unpadded = {"moe_intermediate_size": 128} if name == "qwen3_moe" else {}
    source, generator = saved(name, tmp_path, **unpadded), torch.Generator().manual_seed(0)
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
    if OLD_MODELOPT:  # which lists only linear layers
        modules.remove("model.embed_tokens")
    meanings = []
    for folder in folders:
        block, config = read(folder, "hf_quant_config.json")["quantization"], read(folder, "config.json")
        patterns, config = block.pop("exclude_modules"), config["quantization_config"]
        assert config.pop("ignore") == patterns
        assert config.pop("quant_method", None) == (None if folder.name == "ours" else "modelopt")
        meanings.append((block, config, [x for x in modules if any(fnmatchcase(x, pattern) for pattern in patterns)]))
    assert meanings[0] == meanings[1]


@pytest.mark.parametrize(
    ("name", "settings", "quant", "layers"),
    [
        ("llama3", {"head_dim": 64, "num_key_value_heads": 1}, "int8", "all"),
        ("llama3", {"rotary_pct": 0.5}, "none", None),
        ("llama", {"intermediate_size": 100, "mlp_bias": True}, "fp8-w8a8", "ffn"),
        ("mistral", {}, "fp8", "all"),
        ("mixtral", {"intermediate_size": 104}, "int8", "ffn"),
        ("qwen2", {"use_sliding_window": False, "rope_scaling": YARN | {"attention_factor": 1.5}}, "int8", "ffn"),
        ("qwen2", {"num_key_value_heads": 1}, "fp8-w8a8", "all"),
        ("qwen3", {}, "int8", "all"),
        ("qwen2_moe", {}, "int8", "ffn"),
        ("qwen3_moe", {}, "fp8-w8a8", "ffn"),
        ("gemma3", {"intermediate_size": 200}, "int8", "ffn"),
        ("gemma3_multimodal", {}, "int8", "ffn"),
        ("phi3_longrope", {"intermediate_size": 100, "num_key_value_heads": 1}, "fp8-w8a8", "all"),
        ("deepseek_v3", {}, "int8", "ffn"),
    ],
)
def test_an_export_holds_the_checkpoints_model(name, settings, quant, layers, trtllm, tmp_path):
    from tensorrt_llm.exported import exported_model

    source, output = saved(name, tmp_path, **settings), tmp_path / "split"
    # float16 rounds what is dequantized, and Gemma's norms, least. Qwen3 must be in bfloat16, and here has neither.
    options = {"tp": 2, "dtype": "bfloat16" if name.startswith("qwen3") else "float16"}
    if quant == "none":
        checkpoint = convert(source, output, **options)
    else:
        checkpoint = quantize(source, output, quant=quant, layers=layers, **options)
    exported = export_hf(checkpoint, tmp_path / "exported")

    tokens = TOKENS[: read(exported, "config.json")["max_position_embeddings"]]
    assert_close(exported_model(exported, tp=2)(tokens), reference_logits(reference_model(source, checkpoint), tokens))
    assert (exported / "hf_quant_config.json").exists() == (quant in ("int8", "fp8-w8a8"))


def test_the_config_is_spelled_for_the_transformers_that_tensorrt_llm_pins(tmp_path):
    source, old_names = saved("qwen3_moe", tmp_path), ("rope_theta", "rope_scaling", "num_experts")
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 777.0}
    edit_config(source, old_names, rope_parameters=dynamic, num_local_experts=4)
    config = read(export_hf(source, tmp_path / "exported", quant="none"), "config.json")
    assert [config[name] for name in old_names] == [777.0, None, 4] and config["torch_dtype"] == "bfloat16"


@pytest.mark.parametrize("quant", ["int8", "fp8-w8a8"])
def test_transformers_does_not_take_the_codes_for_weights(quant, tmp_path):
    exported = export_hf(saved("llama", tmp_path), tmp_path / "exported", quant=quant)
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(exported)


def test_an_export_is_no_longer_than_a_window_that_would_not_be_applied(trtllm, tmp_path, capsys):
    def length(name):
        return read(export_hf(saved(name, tmp_path), tmp_path / name, quant="none"), "config.json")[key]

    key = "max_position_embeddings"
    assert [length(name) for name in ("mistral", "phi3", "gemma3")] == [WINDOW, WINDOW, 512]
    assert f"limited to {WINDOW} tokens" in capsys.readouterr().err
    trtllm.set_version("1.4.0rc1")
    assert [length(name) for name in ("mistral", "phi3")] == [512, WINDOW]


def test_int8_is_refused_beside_a_gpu_and_release_that_would_garble_it(trtllm, tmp_path):
    trtllm.set_gpus("NVIDIA GeForce RTX 5090", 120)
    with pytest.raises(TrtkitError, match=r"orders INT8 weights wrongly for the .*5090"):
        export_hf(saved("llama", tmp_path), tmp_path / "exported")
    assert export_hf(saved("mixtral", tmp_path), tmp_path / "exported").exists()
    trtllm.set_version("1.4.0rc1")
    assert export_hf(saved("llama", tmp_path, mlp_bias=True), tmp_path / "exported").exists()


def test_a_float32_qwen3_is_narrowed_to_the_type_that_its_kernel_takes(tmp_path):
    exported = export_hf(saved("qwen3", tmp_path, dtype=torch.float32), tmp_path / "exported")
    assert read(exported, "config.json")["torch_dtype"] == "bfloat16"


def test_an_export_names_no_code_to_run(tmp_path):
    """TensorRT-LLM reads the config with trust_remote_code on, whatever it is told."""
    edit_config(save_tiny_model("llama", tmp_path / "model"), auto_map={"AutoConfig": "someone/repo--code.Config"})
    assert "auto_map" not in read(export_hf(tmp_path / "model", tmp_path / "exported", quant="none"), "config.json")


@pytest.mark.parametrize(
    ("name", "settings", "options", "message"),
    [
        ("llama", {"mlp_bias": True}, {}, "drops the bias.*ffn.gate.*fp8-w8a8"),
        ("qwen2", {}, {"layers": "all"}, "drops the bias.*qkv.*--layers ffn"),
        ("llama", {"hidden_act": "relu"}, {}, "activation = relu"),
        ("llama", {"rope_scaling": YARN}, {}, "rope.scaling = yarn"),
        ("llama", {"hidden_size": 96, "head_dim": 32}, {}, "hidden size to be a multiple of 64"),
        ("qwen3", {"rope_scaling": YARN}, {}, "rope.scaling = yarn"),
        ("qwen3", {"head_dim": 48}, {}, "heads of size 48"),
        ("qwen3", {"dtype": torch.float16}, {}, "only in bfloat16"),
        ("qwen3_moe", {"norm_topk_prob": False}, {}, "experts.normalize = False"),
        ("qwen2_moe", {"norm_topk_prob": True}, {}, "experts.normalize = True"),
        ("gemma3", {"final_logit_softcapping": 2.0}, {}, "logit_softcap = 2.0"),
        ("deepseek_v3", {"rms_norm_eps": 0.1}, {}, "mla.norm_eps"),
        ("phi3", {}, {}, "Phi-3"),
        ("deepseek_v3", {}, {"layers": "all"}, "latent"),
    ],
)
def test_what_the_pytorch_backend_would_get_wrong_is_refused(name, settings, options, message, tmp_path):
    with pytest.raises(TrtkitError, match=message):
        export_hf(saved(name, tmp_path, **settings), tmp_path / "exported", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_stage_may_not_start_inside_a_pattern_of_windows(tmp_path):
    with pytest.raises(TrtkitError, match="windows at this pp"):
        export_hf(convert(saved("gemma3", tmp_path), tmp_path / "split", pp=2), tmp_path / "exported")


def test_only_an_earlier_export_is_replaced(tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    export_hf(source, tmp_path / "exported")
    assert not (export_hf(source, tmp_path / "exported", quant="none") / "hf_quant_config.json").exists()
    with pytest.raises(TrtkitError, match="being read"):
        export_hf(source, source)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["exported", "model"]


@pytest.mark.parametrize("name", ["gpt_neox", "opt", "opt_350m"])
def test_a_split_checkpoint_of_gpt_neox_or_opt_comes_back_as_its_source(name, tmp_path):
    source = save_tiny_model(name, tmp_path / "model")
    exported = export_hf(convert(source, tmp_path / "checkpoint", tp=2), tmp_path / "export")
    found, expected = (reference_logits(reference_model(x), TOKENS) for x in (exported, source))
    assert (found == expected).all()
