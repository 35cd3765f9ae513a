"""Merged adapters against PEFT running them unmerged."""

import json

import peft
import pytest
import torch

from support.tiny_models import assert_matches, reference_model, save_tiny_model, stored_weights
from trtkit.convert import convert, stream
from trtkit.errors import TrtkitError
from trtkit.model.checkpoint import Checkpoint
from trtkit.quantize import quantize

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def save_adapter(source, folder, safe_serialization=True, **settings):
    """Returns the adapted model."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(reference_model(source), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 20
    model.save_pretrained(folder, safe_serialization=safe_serialization)
    return model.eval()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"safe_serialization": False, "use_rslora": True}),
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
        ("llama_biases", {"bias": "all", "modules_to_save": ["post_attention_layernorm"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
        ("phi3", {}),
        ("falcon_grouped", {}),
        ("gemma3_multimodal", {"target_modules": ["q_proj", "v_proj"]}),
        ("deepseek_v3", {"target_modules": ["q_b_proj", "kv_b_proj"]}),
    ],
)
def test_a_merged_adapter_matches_peft(name, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_ELEMENTS", 50 * 128)
    source = save_tiny_model(name, tmp_path / "model")
    adapted = save_adapter(source, tmp_path / "adapter", **settings)

    output = convert(source, tmp_path / "out", lora=tmp_path / "adapter", dtype="float32", tp=2)

    assert_matches(output, adapted)
    with pytest.raises(AssertionError):
        assert_matches(output, reference_model(source))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    ],
)
def test_adapting_one_side_of_a_tied_matrix_unties_it(settings, tmp_path):
    source = save_tiny_model("llama3", tmp_path / "model")
    adapted = save_adapter(source, tmp_path / "adapter", **settings)

    output = convert(source, tmp_path / "out", lora=tmp_path / "adapter", dtype="float32")

    assert not Checkpoint(output).spec.tied_head
    assert_matches(output, adapted)


@pytest.fixture
def pair(tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    save_adapter(source, tmp_path / "adapter")
    return source, tmp_path / "adapter"


def test_quantize_merges_first(pair, tmp_path):
    source, adapter = pair
    merged = convert(source, tmp_path / "merged", lora=adapter, dtype="float32")
    direct = quantize(source, tmp_path / "direct", lora=adapter, dtype="float32")
    assert stored_weights(direct) == stored_weights(quantize(merged, tmp_path / "staged"))
    assert Checkpoint(direct).manifest.lora == str(adapter)


def test_the_adapters_chat_template_replaces_the_base_models(pair, tmp_path):
    source, adapter = pair
    (source / "chat_template.jinja").write_text("base")
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "tuned"}')
    output = convert(source, tmp_path / "out", lora=adapter)
    assert "tuned" in (output / "tokenizer_config.json").read_text() and not (output / "chat_template.jinja").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, 'only "LORA"'),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication is not supported"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base model"),
        ({"use_dora": True}, "cannot be merged"),
    ],
)
def test_an_adapter_that_is_not_a_plain_sum_is_refused(settings, message, pair, tmp_path):
    source, adapter = pair
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(TrtkitError, match=message):
        convert(source, tmp_path / "out", lora=adapter)


@pytest.mark.parametrize(
    ("other", "message"), [({"intermediate_size": 64}, "does not fit"), ({"num_hidden_layers": 1}, "matches no matrix")]
)
def test_an_adapter_for_another_model_is_refused(other, message, pair, tmp_path):
    with pytest.raises(TrtkitError, match=f"{message}.*Give the base model"):
        convert(save_tiny_model("llama", tmp_path / "other", **other), tmp_path / "out", lora=pair[1])


def test_model_and_adapter_in_each_others_places(pair, tmp_path):
    source, adapter = pair
    with pytest.raises(TrtkitError, match=r"is a PEFT adapter.*--lora"):
        convert(adapter, tmp_path / "out")
    with pytest.raises(TrtkitError, match="has no adapter_config"):
        convert(source, tmp_path / "out", lora=source)
    with pytest.raises(TrtkitError, match="is a checkpoint"):
        convert(convert(source, tmp_path / "checkpoint"), tmp_path / "out", lora=adapter)
