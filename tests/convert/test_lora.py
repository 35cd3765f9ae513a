"""Merged adapters against PEFT running them unmerged."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from support.adapters import save_adapter
from support.tiny_models import assert_matches, reference_model, save_tiny_model, stored_weights
from trtkit.cli import app
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.quantize import quantize
from trtkit.storage.checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"safe_serialization": False, "use_rslora": True}),
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}}),
        ("llama", {"use_dora": True}),
        *(
            ("llama", {"init_lora_weights": start})
            for start in (False, "gaussian", "eva", "orthogonal", "mica", "nora")
        ),
        ("llama3", {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
        ("llama3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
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
    monkeypatch.setattr("trtkit.model.row_runs.RUN_ELEMENTS", 50 * 128)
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
        *(({"init_lora_weights": start}, "changes the base model") for start in ("pissa_niter_4", "astra", "later")),
        ({"kasa_config": {"beta": 0.1}}, "kasa_config is not supported"),
        ({"a_later_setting": True}, "a_later_setting is not supported"),
        ({"task_type": "SEQ_CLS"}, "not to generate text"),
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


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_the_remedy_for_a_start_that_changes_the_base_model_works(start, tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    untrained = peft.get_peft_model(
        reference_model(source),
        peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=start),
    )
    untrained.peft_config["default"].init_lora_weights = True
    untrained.save_pretrained(tmp_path / "untrained")
    adapted = save_adapter(source, tmp_path / "adapter", init_lora_weights=start)
    with pytest.raises(TrtkitError, match="path_initial_model_for_weight_conversion"):
        convert(source, tmp_path / "out", lora=tmp_path / "adapter")

    adapted.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "untrained"))

    assert_matches(convert(source, tmp_path / "out", lora=tmp_path / "plain", dtype="float32"), adapted.eval())


def test_an_unknown_setting_that_is_off_and_names_of_a_compiled_model(pair, tmp_path):
    source, adapter = pair
    config, weights = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    settings = {"alpha_pattern": {"^model.layers.1.mlp.up_proj": 20}, "later": None, "use_later": False}
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    adapted = peft.PeftModel.from_pretrained(reference_model(source), adapter)
    names = {name.replace(".model.", ".model._orig_mod.", 1): x.clone() for name, x in load_file(weights).items()}
    save_file({name.replace(".weight", ".default.weight"): x for name, x in names.items()}, tmp_path / "renamed")
    (tmp_path / "renamed").replace(weights)
    assert_matches(convert(source, tmp_path / "out", lora=adapter, dtype="float32"), adapted)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float8_e5m2])
def test_factors_that_are_codes_are_refused(dtype, tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    save_adapter(source, tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: x.to(dtype) if "lora_A" in name else x for name, x in load_file(file).items()}, file)
    with pytest.raises(TrtkitError, match=r"lora_A\.weight is not float32"):
        convert(source, tmp_path / "out", lora=tmp_path / "adapter")


def test_an_adapter_without_factors_is_refused(pair, tmp_path):
    save_file({}, pair[1] / "adapter_model.safetensors")
    with pytest.raises(TrtkitError, match="holds no LoRA factors"):
        convert(pair[0], tmp_path / "out", lora=pair[1])


def test_the_remedy_for_added_tokens_works(tmp_path):
    source, resized = save_tiny_model("llama", tmp_path / "model"), tmp_path / "resized"
    model = reference_model(source)
    model.resize_token_embeddings(208, mean_resizing=False)
    model.save_pretrained(resized)
    adapted = save_adapter(resized, tmp_path / "adapter", modules_to_save=["embed_tokens", "lm_head"])
    with pytest.raises(TrtkitError, match="resize_token_embeddings"):
        convert(source, tmp_path / "out", lora=tmp_path / "adapter")
    assert_matches(convert(resized, tmp_path / "out", lora=tmp_path / "adapter", dtype="float32"), adapted)


@pytest.mark.parametrize("is_named_too", [False, True])
def test_an_adapter_beside_whole_weights_is_applied_once(is_named_too, pair, tmp_path):
    source, adapter = pair
    adapted = peft.PeftModel.from_pretrained(reference_model(source), adapter)
    shutil.copytree(adapter, source, dirs_exist_ok=True)

    output = convert(source, tmp_path / "out", dtype="float32", lora=source if is_named_too else None)

    assert_matches(output, adapted)
    assert_matches(output, reference_model(source))
    (source / "adapter_model.safetensors").unlink()
    with pytest.raises(TrtkitError, match=r"already merged.*remove adapter_config\.json"):
        convert(source, tmp_path / "out")


def test_two_adapters_are_both_merged(pair, tmp_path):
    (source, first), second = pair, tmp_path / "second"
    save_adapter(source, second, seed=1, r=2, target_modules=["q_proj", "lm_head"])
    both = peft.PeftModel.from_pretrained(reference_model(source), first)
    both.load_adapter(second, "second")
    both.base_model.set_adapter(["default", "second"])

    words = ["convert", source, "-o", tmp_path / "out", "--dtype=float32", "--lora", first, "--lora", second]
    assert CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code == 0

    assert_matches(tmp_path / "out", both.eval())
    assert Checkpoint(tmp_path / "out").manifest.adapters == [str(first), str(second)]


@pytest.mark.parametrize(
    ("settings", "message"), [({"use_dora": True}, "do not add up"), ({"modules_to_save": ["lm_head"]}, "replaces")]
)
def test_two_adapters_that_do_not_add_up_are_refused(settings, message, tmp_path):
    source, adapters = save_tiny_model("llama", tmp_path / "model"), [tmp_path / "first", tmp_path / "second"]
    for seed, folder in enumerate(adapters):
        save_adapter(source, folder, seed=seed, **settings)
    with pytest.raises(TrtkitError, match=message):
        convert(source, tmp_path / "out", lora=adapters)
