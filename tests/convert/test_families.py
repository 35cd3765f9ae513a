"""Every family, through convert or quantize, build and the native runtime, against transformers."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.tiny_models import (
    ORIGINAL_LENGTH,
    RECENT_MODELS,
    TINY_MODELS,
    TOKENS,
    assert_close,
    assert_matches,
    edit_config,
    edit_tensors,
    reference_logits,
    reference_model,
    save_tiny_model,
    skip_if_transformers_fails,
    stored_weights,
    tiny_model,
)
from trtkit import LLM
from trtkit.convert import convert
from trtkit.model.families import FAMILIES
from trtkit.model.families.family import Family, Trtllm
from trtkit.model.families.llama import TENSORS, like_llama
from trtkit.model.families.rope import read_rope
from trtkit.quantize import quantize
from trtkit.storage.checkpoint import Checkpoint


def native_logits(checkpoint, tokens=TOKENS, step=None):
    """`step` tokens at a time; by default in one prefill."""
    limits = {"max_batch_size": 1, "max_seq_len": len(tokens) + 1, "max_num_tokens": step or len(tokens)}
    with LLM(checkpoint, backend="native", device="cpu", **limits) as llm:
        return llm.logits(tokens)


@pytest.mark.parametrize("name", TINY_MODELS)
def test_float_model_matches_transformers(name, tmp_path):
    skip_if_transformers_fails(name)
    source = save_tiny_model(name, tmp_path / "model")
    expected = reference_logits(reference_model(source), TOKENS)

    whole, split = (convert(source, tmp_path / f"tp{tp}", tp=tp) for tp in (1, 2))

    assert_matches(whole, reference_model(source))
    assert_close(native_logits(whole), expected)
    assert_close(native_logits(split, step=1), expected)
    assert stored_weights(split) == stored_weights(whole)


@pytest.mark.parametrize("name", TINY_MODELS)
@pytest.mark.parametrize(("quant", "layers", "tp", "step"), [("int8", "ffn", 1, 1), ("fp8", "all", 2, None)])
def test_quantized_model_matches_transformers_holding_its_weights(name, quant, layers, tp, step, tmp_path):
    skip_if_transformers_fails(name)
    source = save_tiny_model(name, tmp_path / "model")

    checkpoint = quantize(source, tmp_path / "checkpoint", quant=quant, layers=layers, tp=tp)

    assert_close(native_logits(checkpoint, step=step), reference_logits(reference_model(source, checkpoint), TOKENS))


def test_every_family_is_tested():
    compared_with_a_relative = {"chatglm", "deepseek"}
    tested = {model_type for model_type, _ in (TINY_MODELS | RECENT_MODELS).values()}
    assert FAMILIES.keys() <= tested | compared_with_a_relative


def test_longrope_takes_its_short_factors_within_the_original_length(tmp_path):
    source, tokens = save_tiny_model("phi3_longrope", tmp_path / "model"), TOKENS[: ORIGINAL_LENGTH - 1]
    logits = native_logits(convert(source, tmp_path / "checkpoint"), tokens)
    assert_close(logits, reference_logits(reference_model(source), tokens))


def renamed(tensors, *replacements):
    for old, new in replacements:
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


@pytest.mark.parametrize(
    ("chatglm", "glm"),
    [
        ({"rope_ratio": 50}, {"rope_theta": 500000.0}),
        ({"rope_ratio": 4, "chatglm_version": "chatglm2"}, {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    ],
)
def test_chatglm_matches_the_glm_of_transformers(chatglm, glm, tmp_path):
    source = save_tiny_model("glm", tmp_path / "model", rms_norm_eps=1e-5, **glm)
    expected = reference_logits(reference_model(source), TOKENS)
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", "query_key_value")] = torch.cat(parts)
    tensors = renamed(
        tensors,
        ("model.layers", "transformer.encoder.layers"), ("self_attn", "self_attention"), ("o_proj", "dense"),
        ("gate_up_proj", "dense_h_to_4h"), ("down_proj", "dense_4h_to_h"), ("lm_head", "transformer.output_layer"),
        ("model.embed_tokens", "transformer.embedding.word_embeddings"),
        ("model.norm", "transformer.encoder.final_layernorm"),
    )  # fmt: skip
    save_file(tensors | {"transformer.rotary_pos_emb.inv_freq": torch.ones(8)}, source / "model.safetensors")
    config = {
        "model_type": "chatglm", "architectures": ["ChatGLMModel"], "auto_map": {"AutoModel": "modeling.ChatGLMModel"},
        "hidden_size": 128, "num_layers": 2, "num_attention_heads": 4, "kv_channels": 32, "multi_query_attention": True,
        "multi_query_group_num": 2, "ffn_hidden_size": 256, "padded_vocab_size": 200, "seq_length": 512,
        "add_qkv_bias": True,
    }  # fmt: skip
    (source / "config.json").write_text(json.dumps(config | chatglm))

    assert_close(native_logits(convert(source, tmp_path / "checkpoint", tp=2)), expected)


def test_deepseek_moe_matches_a_qwen2_moe_whose_shared_gate_is_one_half(tmp_path):
    settings = {"shared_expert_intermediate_size": 192, "mlp_only_layers": [0], "qkv_bias": False}
    source = save_tiny_model("qwen2_moe", tmp_path / "model", **settings)
    gate, down = (f"model.layers.1.mlp.shared_expert{name}.weight" for name in ("_gate", ".down_proj"))
    with edit_tensors(source) as tensors:
        tensors[gate].zero_()
    expected = reference_logits(reference_model(source), TOKENS)
    del tensors[gate]
    tensors[down] /= 2
    save_file(renamed(tensors, ("shared_expert", "shared_experts")), source / "model.safetensors")
    edit_config(
        source, model_type="deepseek", architectures=["DeepseekForCausalLM"], n_routed_experts=4, n_shared_experts=2,
        first_k_dense_replace=1,
    )  # fmt: skip

    assert_close(native_logits(convert(source, tmp_path / "checkpoint", tp=2), step=1), expected)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "granitemoe", "deepseek_v3", "gemma3_multimodal"])
def test_tensors_may_have_the_names_and_stacking_that_transformers_holds_in_memory(name, tmp_path):
    source = save_tiny_model(name, tmp_path / "model")
    usual = stored_weights(convert(source, tmp_path / "usual"))
    state = {key: tensor.bfloat16() for key, tensor in tiny_model(name).state_dict().items()}
    save_file(state, source / "model.safetensors")

    assert stored_weights(convert(source, tmp_path / "checkpoint")) == usual


def test_deepseek_v3_is_read_from_block_scaled_fp8_without_its_prediction_layer(tmp_path):
    source, rows, columns = save_tiny_model("deepseek_v3", tmp_path / "model", torch.float32), 32, 48
    scaled, generator = {}, torch.Generator().manual_seed(0)
    with edit_tensors(source) as tensors:
        for name, tensor in tensors.items():
            if "_proj" in name:
                height, width = tensor.shape
                scales = (1 + torch.rand(-(-height // rows), -(-width // columns), generator=generator)) / 400
                spread = torch.kron(scales, torch.ones(rows, columns))[:height, :width]
                codes = (tensor / spread).to(torch.float8_e4m3fn)
                scaled |= {name: codes, f"{name}_scale_inv": scales}
                tensors[name] = codes.float() * spread
    reference = reference_model(source)
    with edit_tensors(source) as tensors:
        tensors |= scaled | {"model.layers.2.eh_proj.weight": torch.ones(4, 4)}
    edit_config(
        source, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [rows, columns]}
    )

    assert_matches(convert(source, tmp_path / "exact", dtype="float32", tp=2), reference)
    assert Checkpoint(convert(source, tmp_path / "auto")).manifest.dtype == "bfloat16"


def test_the_comparison_notices_a_small_wrong_detail(tmp_path):
    source = save_tiny_model("mistral", tmp_path / "model")
    expected = reference_logits(reference_model(source), TOKENS)
    edit_config(source, rope_theta=10100.0, remove=["rope_parameters"])
    with pytest.raises(AssertionError):
        assert_close(native_logits(convert(source, tmp_path / "checkpoint")), expected)


def test_the_family_that_the_docs_add_works(tmp_path, monkeypatch):
    page, example = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8"), {}
    exec(page.partition("```python\n")[2].partition("```")[0], example)
    assert "seed_oss" not in FAMILIES
    monkeypatch.setitem(FAMILIES, "seed_oss", example["SEED_OSS"])
    monkeypatch.setitem(TINY_MODELS, "seed_oss", ("seed_oss", TINY_MODELS["llama"][1] | {"head_dim": 32}))
    source = save_tiny_model("seed_oss", tmp_path / "model")

    logits = native_logits(convert(source, tmp_path / "checkpoint"))
    assert_close(logits, reference_logits(reference_model(source), TOKENS))


def test_the_family_that_the_first_manual_added_still_works(tmp_path, monkeypatch):
    def ernie(config):
        spec, bias = like_llama(config), config.flag("use_bias")
        rope = read_rope(config, spec.head_size, interleaved=True)
        return replace(spec, rope=rope, qkv_bias=bias, out_bias=bias, ffn_bias=bias)

    trtllm = Trtllm("Ernie4_5ForCausalLM", never="it lacks this architecture")
    defaults = {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 500000.0, "tie_word_embeddings": True}
    family = Family("ernie4_5", "ERNIE 4.5", ernie, TENSORS, trtllm, defaults=defaults)
    monkeypatch.setitem(FAMILIES, "ernie4_5", family)
    source = save_tiny_model("ernie4_5", tmp_path / "model")

    assert_matches(convert(source, tmp_path / "checkpoint"), reference_model(source))
