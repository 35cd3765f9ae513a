"""The text model of a multimodal folder, against transformers running the whole model on text."""

import copy
import json
import re

import pytest
import torch
import transformers

from support import any_models
from support.tiny_models import (
    RECENT_MODELS,
    TINY_MODELS,
    TOKENS,
    assert_close,
    assert_matches,
    assert_read_exactly,
    edit_config,
    edit_tensors,
    randomized,
    reference_logits,
)
from trtkit import LLM
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.model.families import describe
from trtkit.model.families.multimodal import MULTIMODAL
from trtkit.report import report

# Those whose text model is none of Llama's close relatives.
RECENT = [name for name, text in MULTIMODAL.items() if not re.match(r"llama|mistral|gemma3|qwen(2|3_vl)", text)]
SMALL = {
    "hidden_size": 32, "embed_dim": 32, "d_model": 32, "intermediate_size": 32, "mlp_dim": 32, "encoder_ffn_dim": 32,
    "out_hidden_size": 128, "num_hidden_layers": 1, "depth": 1, "encoder_layers": 1, "resampler_depth": 1,
    "num_attention_heads": 2, "num_heads": 2, "encoder_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16,
    "vocab_size": 32, "num_visual_indicator_tokens": 2, "hidden_stride": 1, "output_channels": 32,
}  # fmt: skip
THREE_POSITIONS = {"rope_theta": 1e6, "rope_scaling": {"rope_type": "default", "mrope_section": [4, 6, 6]}}


def save_multimodal(model_type, folder, /, **text):
    config_class = transformers.CONFIG_MAPPING[model_type]
    usual, parts = config_class().to_dict(), {}
    for part in config_class.sub_configs:
        parts[part] = usual[part] | {key: size for key, size in SMALL.items() if key in usual[part]}
    parts["text_config"] = TINY_MODELS["llama"][1] | {"model_type": MULTIMODAL[model_type], "head_dim": 32} | text
    if "_vl" in MULTIMODAL[model_type]:
        parts["text_config"] |= THREE_POSITIONS
    if model_type == "ovis2":  # which repeats these two
        parts |= {"vocab_size": 200, "hidden_size": 128}
    config = config_class(**json.loads(json.dumps(parts)))
    model_class = getattr(transformers, config_class.__name__.replace("Config", "ForConditionalGeneration"))
    model = randomized(model_class._from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("model_type", [name for name in MULTIMODAL if name not in ("gemma3", *RECENT)])
def test_the_text_model_runs(model_type, tmp_path):
    model = save_multimodal(model_type, tmp_path / "model")
    assert_matches(convert(tmp_path / "model", tmp_path / "out", dtype="float32"), model)


@pytest.mark.parametrize("model_type", RECENT)
def test_a_recent_text_model_is_read(model_type, tmp_path):
    model = randomized(any_models.tiny_model(model_type))
    model.save_pretrained(tmp_path)
    assert_read_exactly(tmp_path, model)


def test_ministral_3_is_read_from_its_mistral_3_folder(tmp_path):
    assert_read_exactly(
        tmp_path, save_multimodal("mistral3", tmp_path, model_type="ministral3", **RECENT_MODELS["ministral3"][1])
    )


def test_a_hybrid_runs_from_its_multimodal_folder(tmp_path):
    model = randomized(any_models.tiny_model("qwen3_5"))
    copy.deepcopy(model).bfloat16().save_pretrained(tmp_path)
    with LLM(tmp_path, quant="none", backend="native", device="cpu") as llm:
        assert_close(llm.logits(TOKENS), reference_logits(model, TOKENS))


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_text_config_that_leaves_out_its_defaults(model_type):
    needed = {"qwen3_vl": {"rope_theta": 5e6}, "glm4v_moe": {"head_dim": 128}}
    sparse = {"model_type": MULTIMODAL[model_type]} | needed.get(model_type, {})
    full = transformers.AutoConfig.for_model(**sparse).to_dict()
    specs = [describe({"model_type": model_type, "text_config": text}, "the model").spec for text in (sparse, full)]
    assert specs[0] == specs[1]


def test_another_text_model_than_the_usual_one_and_its_report(tmp_path):
    model = save_multimodal("llava", tmp_path / "model", model_type="qwen3")
    edit_config(tmp_path / "model", vocab_size=32064, hidden_size=4096)  # as LLaVA 1.5 has them; they mean nothing
    assert_matches(checkpoint := convert(tmp_path / "model", tmp_path / "out"), model)
    assert report(checkpoint, tmp_path / "report", windows=1, window_len=16, quick=True).candidates[0].kl_mean < 1e-4


def test_the_first_qwen2_vl_config_has_no_text_config(tmp_path):
    model = save_multimodal("qwen2_vl", tmp_path / "model")
    flat = TINY_MODELS["llama"][1] | {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    edit_config(tmp_path / "model", remove=["text_config"], **flat)
    assert_matches(convert(tmp_path / "model", tmp_path / "out"), model)


def test_only_the_other_modalities_are_left_out(tmp_path):
    save_multimodal("mistral3", tmp_path / "model")
    with edit_tensors(tmp_path / "model") as tensors:
        tensors["language_model.model.layers.0.self_attn.q_proj.bias"] = torch.ones(128)
    with pytest.raises(TrtkitError, match=r"q_proj\.bias, for which its config has no place"):
        convert(tmp_path / "model", tmp_path / "out")


def test_a_text_model_that_is_not_supported_is_named():
    with pytest.raises(TrtkitError, match=r"'mistral3'.*text model of type 'helium', which has no family"):
        describe({"model_type": "mistral3", "text_config": {"model_type": "helium"}}, "the model")
