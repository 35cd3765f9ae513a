"""The hybrids and the other recent families, from their files to a reply, against transformers.

TRTKIT_ALL_MODELS=1 pytest tests/convert/test_recent_families.py    runs every model in every format.
"""

import itertools
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.real_text import TEXT
from support.rounded_twins import rounded_tensors, save_twin
from support.speculation import eager
from support.tiny_models import (
    RECENT_MODELS,
    TOKENS,
    assert_close,
    assert_read_exactly,
    edit_config,
    edit_tensors,
    reference_logits,
    reference_model,
    save_tiny_model,
    skip_if_transformers_fails,
    tiny_model,
)
from trtkit import LLM, SamplingParams
from trtkit.convert import convert
from trtkit.convert.huggingface import HuggingFaceModel
from trtkit.errors import TrtkitError
from trtkit.model.families import FAMILIES
from trtkit.model.formats import MXFP4
from trtkit.quantize import quantize
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.source import locate

# The kernels for 4 bits round their inputs more coarsely. Any vector of these models, made constant, gives 0.3 or more.
TOLERANCES = {"none": 1e-2, "int8": 1e-2, "int4": 3e-2}
# Each model in one format, in turn, so that the three forms of a family have all three.
CASES = list(zip(RECENT_MODELS, itertools.cycle(TOLERANCES)))
if os.environ.get("TRTKIT_ALL_MODELS"):
    CASES = list(itertools.product(RECENT_MODELS, TOLERANCES))
LIMITS = {"backend": "native", "device": "cpu", "max_batch_size": 1, "max_seq_len": 256}
# A reply of two tokens in random order, so that prompt lookup always has a guess, and is wrong half the time.
COIN_TOSSES = SamplingParams(logit_bias={7: 100, 8: 100}, temperature=5, seed=0, max_tokens=40, logprobs=20)


@pytest.mark.parametrize("name", RECENT_MODELS)
def test_the_tensors_are_read_as_transformers_saves_them_and_as_it_holds_them(name, tmp_path):
    skip_if_transformers_fails(name)
    source = save_tiny_model(name, tmp_path)
    reference = reference_model(source)
    assert_read_exactly(source, reference)

    save_file({key: tensor.clone() for key, tensor in reference.state_dict().items()}, source / "model.safetensors")
    assert_read_exactly(source, reference)


def holding_the_weights_of(checkpoint, source, name):
    """transformers, with every matrix rounded as `layers="all"` rounds it."""
    if not FAMILIES[RECENT_MODELS[name][0]].keeps_hf_layout:
        return reference_model(source, checkpoint)
    reference = reference_model(save_twin(source, rounded_tensors(source, checkpoint), source.with_name("twin")))
    head = reference.lm_head.weight.detach()
    scales = head.abs().amax(-1, keepdim=True) / 127
    reference.lm_head.weight = torch.nn.Parameter((head / scales).round() * scales)
    return reference


def reply_error(result, reference):
    """The largest in a log-probability, as a share of the logits' standard deviation."""
    [reply] = result.outputs
    logits = reference_logits(reference, result.prompt_token_ids + reply.token_ids[:-1])[-len(reply.token_ids) :]
    expected, errors = torch.from_numpy(logits).log_softmax(-1).numpy(), []
    for row, token, logprobs in zip(expected, reply.token_ids, reply.logprobs, strict=True):
        found = {token: logprobs.chosen, **logprobs.top}
        errors.append(np.abs(row[list(found)] - list(found.values())).max())
    return np.max(errors) / logits.std()


def errors_of_every_way(checkpoint, reference, prompt):
    with LLM(checkpoint, **LIMITS, prompt_lookup=True) as llm:
        speculator = eager(llm).engine.speculator
        [first] = llm.generate(prompt, COIN_TOSSES)
        [second] = llm.generate(prompt + first.outputs[0].token_ids + prompt[:9], COIN_TOSSES)
        in_one_prefill = llm.logits(prompt)
    with LLM(llm.folder, device="cpu", max_num_tokens=1) as llm:
        token_by_token = llm.logits(prompt)

    assert 0 < speculator.num_accepted_tokens < speculator.num_draft_tokens
    assert first.cached_tokens == 0 and second.cached_tokens > len(prompt)  # so also some of the first reply
    expected = reference_logits(reference, prompt)
    return {
        "in one prefill": np.abs(in_one_prefill - expected).max() / expected.std(),
        "token by token": np.abs(token_by_token - expected).max() / expected.std(),
        "with speculation": reply_error(first, reference),
        "from the prefix cache": reply_error(second, reference),
    }


@pytest.mark.parametrize(("name", "quant"), CASES)
def test_every_way_through_the_native_backend_matches_transformers(name, quant, tmp_path):
    skip_if_transformers_fails(name)
    source = save_tiny_model(name, tmp_path / "model")
    if quant == "none":
        checkpoint, reference = convert(source, tmp_path / "checkpoint"), reference_model(source)
    else:
        checkpoint = quantize(source, tmp_path / "checkpoint", quant=quant, layers="all")
        reference = holding_the_weights_of(checkpoint, source, name)

    # Rounding can tip a near tie in a router, and so a model with experts may need another prompt. A fault fails all.
    attempts = 4 if HuggingFaceModel(locate(source)).spec.experts else 1
    for attempt in range(attempts):
        errors = errors_of_every_way(checkpoint, reference, np.roll(TOKENS, 17 * attempt).tolist())
        if is_close := all(error < TOLERANCES[quant] for error in errors.values()):
            break
    assert is_close, errors


def own_code(prefix, module):
    return {
        "auto_map": {"AutoConfig": f"{module}.{prefix}Config", "AutoModelForCausalLM": f"{module}.{prefix}ForCausalLM"}
    }


# By model: settings as its releases spell them, those that they lack, and the tensors that they have besides.
RELEASED = {
    "qwen3_next": (
        {"full_attention_interval": 2, "partial_rotary_factor": 0.25, "rope_theta": 10000, "rope_scaling": None,
         "use_sliding_window": False},
        ["layer_types", "rope_parameters"],
        ["mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight"],
    ),
    "qwen3_5_moe": (
        {"attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": [], "mtp_num_hidden_layers": 1,
         "mamba_ssm_dtype": "float32"},
        ["partial_rotary_factor"],
        ["mtp.norm.weight"],
    ),
    "nemotron_h_moe": (
        own_code("NemotronH", "modeling_nemotron_h")
        | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "attention_head_dim": 32, "rope_theta": 10000,
           "partial_rotary_factor": 1.0, "norm_eps": 1e-5, "time_step_limit": [0.0, float("inf")],
           "num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"},
        ["layers_block_type", "mtp_layers_block_type", "head_dim"],
        ["mtp.layers.0.eh_proj.weight"],
    ),
    "granite4": (
        {"layer_types": ["mamba", "attention", "mamba"], "normalization_function": "rmsnorm", "rope_theta": 10000,
         "rope_scaling": None},
        ["rope_parameters", "time_step_limit"],
        [],
    ),
    "gpt_oss": (
        {key: RECENT_MODELS["gpt_oss"][1][key] for key in ("rope_scaling", "rope_theta")}
        | {"experts_per_token": 2, "initial_context_length": 32},
        ["rope_parameters", "swiglu_alpha"],
        [],
    ),
    "gemma4": (
        {"global_head_dim": 64, "num_global_key_value_heads": None},
        ["per_layer_config"],
        [f"model.layers.{layer}.self_attn.{x}.weight" for layer in (2, 3) for x in ("k_proj", "v_proj", "k_norm")],
    ),
    "gemma4_moe": (
        {"global_head_dim": 64, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"},
        ["per_layer_config"],
        [],
    ),
    "opt_350m": ({"activation_dropout": 0.0, "prefix": "</s>"}, ["enable_bias", "tie_word_embeddings"], []),
    "gpt_neox": (
        {"rotary_pct": 0.5, "rotary_emb_base": 500},
        ["rope_parameters", "rope_theta", "partial_rotary_factor", "attention_bias"],
        [f"gpt_neox.layers.0.attention.{x}" for x in ("bias", "masked_bias", "rotary_emb.inv_freq")],
    ),
    "glm4_moe": (
        {"partial_rotary_factor": 0.5, "rope_theta": 10000, "rope_scaling": None, "num_nextn_predict_layers": 1},
        ["rope_parameters", "num_mtp_layers"],
        ["model.layers.2.eh_proj.weight", "model.layers.2.shared_head.head.weight"],
    ),
    "glm4_moe_lite": (
        {"first_k_dense_replace": 1, "topk_method": "noaux_tc", "partial_rotary_factor": 1.0,
         "num_nextn_predict_layers": 1},
        ["mlp_layer_types", "rope_interleave", "head_dim"],
        ["model.layers.2.enorm.weight"],
    ),
    "minimax_m2": (
        own_code("MiniMaxM2", "modeling_minimax_m2")
        | {"rotary_dim": 16, "rope_theta": 5000000, "attn_type_list": [1, 1], "qk_norm_type": "per_layer",
           "scoring_func": "sigmoid", "use_routing_bias": True, "use_mtp": True, "num_mtp_modules": 3},
        ["rope_parameters", "partial_rotary_factor"],
        [],
    ),
    "smollm3": ({"no_rope_layers": [1, 0], "max_window_layers": 28, "rope_theta": 2e6}, ["rope_parameters"], []),
    "olmo3": ({key: RECENT_MODELS["olmo3"][1][key] for key in ("rope_scaling", "rope_theta")}, ["rope_parameters"], []),
    "ernie4_5_moe": (
        {"moe_layer_end_index": 1, "moe_capacity": [4, 4, 4], "moe_use_aux_free": True, "num_nextn_predict_layers": 1},
        ["num_mtp_layers", "moe_norm_min"],
        ["model.mtp_block.0.mlp.up_proj.weight", "model.mtp_linear_proj.0.weight"],
    ),
    "cohere2": (
        {"sliding_window_pattern": 2, "order_of_interleaved_layers": "local_attn_first", "use_qk_norm": False,
         "rotary_pct": 1.0, "position_embedding_type": "rope_gptj"},
        ["layer_types", "tie_word_embeddings"],
        [],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", RELEASED)
def test_a_folder_as_it_was_released(name, tmp_path):
    skip_if_transformers_fails(name)
    (settings, absent, spare), source = RELEASED[name], save_tiny_model(name, tmp_path)
    reference = reference_model(source)
    edit_config(source, remove=absent, **settings)
    with edit_tensors(source) as tensors:
        tensors |= {key: torch.ones(2, 2) for key in spare}

    assert_read_exactly(source, reference)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("granite4", {"mamba_n_groups": 2, "time_step_limit": (0.5, 1.0), "mamba_proj_bias": True}),
        ("gemma4_moe", {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "use_double_wide_mlp": True,
                        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}),
        ("opt", {"_remove_final_layer_norm": True, "enable_bias": False, "activation_function": "gelu"}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 8}),
        ("ernie4_5_moe", {"num_hidden_layers": 4, "moe_layer_interval": 2, "moe_num_shared_experts": 0}),
    ],
)  # fmt: skip
def test_rarer_settings(name, settings, tmp_path):
    skip_if_transformers_fails(name, **settings)
    source = save_tiny_model(name, tmp_path, **settings)
    assert_read_exactly(source, reference_model(source))


def test_a_tensor_that_no_rule_names_is_refused(tmp_path):
    with edit_tensors(save_tiny_model("gemma4", tmp_path)) as tensors:
        tensors["model.layers.1.self_attn.v_norm.weight"] = torch.ones(64)
    with pytest.raises(TrtkitError, match=r"v_norm\.weight, for which its config has no place"):
        HuggingFaceModel(locate(tmp_path))


def test_block_scaled_fp8_keeps_its_codes_where_a_matrix_is_taken_apart_head_by_head(tmp_path):
    source, side = save_tiny_model("qwen3_next", tmp_path, torch.float32), 24
    generator, scaled = torch.Generator().manual_seed(0), {}
    with edit_tensors(source) as tensors:
        for name in [name for name in tensors if name.endswith(("_proj.weight", "qkvz.weight"))]:
            height, width = tensors[name].shape
            scales = (1 + torch.rand(-(-height // side), -(-width // side), generator=generator)) / 400
            spread = torch.kron(scales, torch.ones(side, side))[:height, :width]
            codes = (tensors[name] / spread).to(torch.float8_e4m3fn)
            scaled |= {name: codes, f"{name}_scale_inv": scales}
            tensors[name] = codes.float() * spread
    reference = reference_model(source)
    with edit_tensors(source) as tensors:
        tensors |= scaled
    edit_config(source, quantization_config={"quant_method": "fp8", "weight_block_size": [side, side]})

    assert_read_exactly(source, reference)
    model = HuggingFaceModel(locate(source))
    assert all(model.block(name, range(2)).format.element == "fp8" for name in ("layers.0.delta.qkvz", "layers.1.qkv"))


def test_the_released_experts_of_gpt_oss_stay_in_four_bits(tmp_path):
    skip_if_transformers_fails("gpt_oss")
    source, reference = save_tiny_model("gpt_oss", tmp_path / "model"), tiny_model("gpt_oss")
    generator = torch.Generator().manual_seed(0)
    with edit_tensors(source) as tensors:
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 124, groups, generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            reference.state_dict()[name].copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(source, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})

    with LLM(source, **LIMITS) as llm:
        assert_close(llm.logits(TOKENS), reference_logits(reference, TOKENS), TOLERANCES["int4"])
    weights = EngineFolder(llm.folder).mapped_weights
    assert {weights[f"layers.1.experts.{matrix}"].format for matrix in ("gate", "up", "down")} == {MXFP4}


@pytest.mark.real_models
def test_pythia_matches_transformers_on_real_text():
    model = "EleutherAI/pythia-160m"
    with LLM(model, quant="none", backend="native", device="cpu") as llm:
        tokens = llm.tokenizer.encode(TEXT)[:512]
        ours = torch.from_numpy(llm.logits(tokens)).double().log_softmax(-1)
    theirs = torch.from_numpy(reference_logits(reference_model(model), tokens)).double().log_softmax(-1)

    kl = (theirs.exp() * (theirs - ours)).sum(-1).mean().item()
    print(f"\n{model}: KL {kl:.1e}")
    assert len(tokens) == 512 and kl <= 1e-4
