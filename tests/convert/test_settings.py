"""A setting in config.json changes the logits as it does in transformers, if need be without a family."""

import re

import pytest
import transformers

from support.tiny_models import assert_matches, edit_config, reference_model, save_tiny_model
from trtkit.convert import convert, settings
from trtkit.convert.fallback import has_family
from trtkit.errors import TrtkitError
from trtkit.model.families import FAMILIES
from trtkit.storage.manifest import read_manifest
from trtkit.storage.source import locate

MIXED_LAYERS = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 8}
PUBLISHED_EXTRAS = {
    "is_llama_config": True, "rope_interleaved": True, "transformers.js_config": {"kv_cache_dtype": "float16"},
    "unsloth_fixed": True, "use_mrope": False, "max_sequence_length": 2048, "pretraining_tp": 2, "use_cache": False,
    "attention_dropout": 0.1, "temperature": 0.6, "interleaved_sliding_window": 8,
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", PUBLISHED_EXTRAS),
        ("llama", {"attn_logit_softcapping": 1.0, "logits_scaling": 3.0, "use_qk_norm": True}),
        ("phi3", MIXED_LAYERS),
        ("mixtral", MIXED_LAYERS | {"num_experts": 4}),
        ("qwen3_moe", MIXED_LAYERS | {"use_sliding_window": True}),
        ("qwen3", {"use_sliding_window": False, "sliding_window": 8, "max_window_layers": 0}),
        ("gemma", {"hidden_activation": "relu"}),
        ("granitemoe", {"mlp_bias": True}),
        ("deepseek_v2", {"rope_interleave": False, "aux_loss_alpha": 0.5, "ep_size": 1}),
        ("gpt2", {"n_ctx": 9, "num_attention_heads": 4}),
    ],
)
def test_a_key_that_transformers_ignores_changes_nothing(name, changes, tmp_path):
    source = save_tiny_model(name, tmp_path / "model")
    edit_config(source, **changes)
    assert_matches(convert(source, tmp_path / "out"), reference_model(source))


def test_another_name_for_the_weights_file_is_refused(tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    edit_config(source, transformers_weights="other.safetensors")
    with pytest.raises(TrtkitError, match="transformers_weights is"):
        convert(source, tmp_path / "out")


def test_a_key_that_would_overrule_what_is_read_leaves_the_model_to_transformers(tmp_path):
    source = save_tiny_model("gpt2", tmp_path / "model")
    edit_config(source, num_attention_heads=2)
    assert "num_attention_heads = 2" in read_manifest(convert(source, tmp_path / "out")).spec.no_family


def test_a_setting_that_only_transformers_knows_has_no_family_unless_it_has_its_default(tmp_path, monkeypatch):
    source = save_tiny_model("gpt2", tmp_path / "model", reorder_and_upcast_attn=False)
    monkeypatch.setattr(settings, "HARMLESS", settings.HARMLESS - {"reorder_and_upcast_attn"})
    assert has_family(locate(source))
    edit_config(source, reorder_and_upcast_attn=True)
    assert not has_family(locate(source))


@pytest.mark.parametrize("model_type", [name for name in FAMILIES if name in transformers.CONFIG_MAPPING])
def test_no_setting_of_transformers_class_is_missed_in_its_source(model_type):
    theirs = transformers.CONFIG_MAPPING[model_type]
    words = set(re.findall(r"\w+", settings._code_of_config_class(model_type)))
    assert {*theirs().to_dict(), *theirs.attribute_map} <= words | settings.HARMLESS
