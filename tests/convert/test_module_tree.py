"""Models without a family, read from transformers' module tree. The tables of roles are model-labelled."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.any_model_checks import check_loading, check_model
from support.any_models import HIDDEN, VOCABULARY, decoder_types, save_tiny_model
from trtkit.convert.module_tree.analysis import outline_of
from trtkit.convert.module_tree.model import TreeModel
from trtkit.convert.module_tree.outline import Outline
from trtkit.errors import TrtkitError

QKVO = "self_attn.{q,k,v,o}_proj"
MLP = "mlp.{gate,up,down}_proj"
EXPERTS = "mlp.experts.N.{gate,up,down}_proj"

# The matrices of the layers by role, under their names in the files. Those that are left out must be "other".
ROLES = {
    "bloom": {"attention": "self_attention.{query_key_value,dense}", "ffn": "mlp.dense_{h_to_4h,4h_to_h}"},
    "deepseek_v3": {
        "attention": "self_attn.{q_a_proj,q_b_proj,kv_a_proj_with_mqa,o_proj}",
        "ffn": MLP,
        "expert": EXPERTS,
        "shared_expert": "mlp.shared_experts.{gate,up,down}_proj",
        "router": "mlp.gate",
    },
    "falcon": {"attention": "self_attention.{query_key_value,dense}", "ffn": "mlp.dense_{h_to_4h,4h_to_h}"},
    "gemma3": {"attention": QKVO, "ffn": MLP},
    "gemma3n_text": {"attention": QKVO, "ffn": MLP},
    "gemma4_text": {"attention": QKVO, "ffn": MLP, "expert": "experts.{gate_up,down}_proj", "router": "router.proj"},
    "glm4_moe": {
        "attention": QKVO,
        "ffn": MLP,
        "expert": EXPERTS,
        "shared_expert": "mlp.shared_experts.{gate,up,down}_proj",
        "router": "mlp.gate",
    },
    "gpt2": {"attention": "attn.c_{attn,proj}", "ffn": "mlp.c_{fc,proj}"},
    "gpt_neox": {"attention": "attention.{query_key_value,dense}", "ffn": "mlp.dense_{h_to_4h,4h_to_h}"},
    "gpt_oss": {"attention": QKVO, "expert": "mlp.experts.{gate_up,down}_proj", "router": "mlp.router"},
    "granitemoe": {
        "attention": QKVO,
        "expert": "block_sparse_moe.{input,output}_linear",
        "router": "block_sparse_moe.router.layer",
    },
    "jamba": {
        "attention": QKVO,
        "recurrent": "mamba.{in,out}_proj",
        "ffn": "feed_forward.{gate,up,down}_proj",
        "expert": "feed_forward.experts.N.{gate,up,down}_proj",
        "router": "feed_forward.router",
    },
    "lfm2": {
        "attention": "self_attn.{q,k,v,out}_proj",
        "recurrent": "conv.{in,out}_proj",
        "ffn": "feed_forward.w{1,2,3}",
    },
    "llama4_text": {
        "attention": QKVO,
        "ffn": "feed_forward.{gate,up,down}_proj",
        "expert": "feed_forward.experts.{gate_up,down}_proj",
        "shared_expert": "feed_forward.shared_expert.{gate,up,down}_proj",
        "router": "feed_forward.router",
    },
    "mamba2": {"recurrent": "mixer.{in,out}_proj"},
    "mixtral": {"attention": QKVO, "expert": "block_sparse_moe.experts.N.w{1,2,3}", "router": "block_sparse_moe.gate"},
    "nemotron_h": {
        "attention": "mixer.{q,k,v,o}_proj",
        "recurrent": "mixer.{in,out}_proj",
        "ffn": "mixer.{up,down}_proj",
        "expert": "mixer.experts.N.{up,down}_proj",
        "shared_expert": "mixer.shared_experts.{up,down}_proj",
        "router": "mixer.gate",
    },
    "opt": {"attention": "self_attn.{q,k,v,out}_proj", "ffn": "fc{1,2}"},
    "qwen3_5": {"attention": QKVO, "recurrent": "linear_attn.{in_proj_qkv,in_proj_z,out_proj}", "ffn": MLP},
    "qwen3_next": {
        "attention": QKVO,
        "recurrent": "linear_attn.{in_proj_qkvz,out_proj}",
        "expert": EXPERTS,
        "shared_expert": "mlp.shared_expert.{gate,up,down}_proj",
        "router": "mlp.{gate,shared_expert_gate}",
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("any-models")

    def folder(kind):
        if kind not in decoder_types():
            pytest.skip(f"transformers {transformers.__version__} has no {kind}")
        return root / kind if (root / kind).exists() else save_tiny_model(kind, root / kind)

    return folder


@pytest.fixture
def edited(saved, tmp_path):
    def copy(kind, tensors=lambda tensors: tensors, **fields):
        folder = shutil.copytree(saved(kind), tmp_path / kind)
        save_file(tensors(load_file(saved(kind) / "model.safetensors")), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
        return folder

    return copy


def expanded(pattern):
    before, choices, after = re.fullmatch(r"([^{]*)(?:\{(.*)\})?(.*)", pattern).groups("")
    return [before + choice + after for choice in choices.split(",")]


@pytest.mark.parametrize("kind", ROLES)
def test_roles(saved, kind):
    found = {
        re.sub(r"\.\d+\.", ".N.", re.split(r"\.\d+\.", weight.module, maxsplit=1)[1]): weight.role
        for weight in TreeModel(saved(kind)).weights.values()
        if weight.layer is not None and weight.role not in ("vector", "other")
    }
    roles = dict(ROLES[kind])
    if kind == "nemotron_h" and '"mlp"' not in (saved(kind) / "config.json").read_text():
        del roles["ffn"]  # transformers 5.5's default config has no dense FFN layer
    assert found == {name: role for role, pattern in roles.items() for name in expanded(pattern)}


@pytest.mark.parametrize("kind", ROLES)
def test_a_layer_at_a_time_gives_the_logits_of_transformers(saved, kind):
    check_model(saved(kind))


@pytest.mark.parametrize("kind", ["deepseek_v3", "gemma3", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_parameters_and_buffers_are_those_of_from_pretrained(saved, kind, dtype):
    check_loading(saved(kind), dtype)


def test_a_config_is_enough_for_an_outline_which_survives_json(saved):
    outline = outline_of(json.loads((saved("gemma3") / "config.json").read_text()), "it")
    assert (outline.vocab_size, outline.hidden_size, outline.max_positions) == (VOCABULARY, HIDDEN, 512)
    assert outline.tied_head and outline.towers == ("model.vision_tower", "model.multi_modal_projector")
    assert outline.layers == tuple(f"model.language_model.layers.{index}" for index in range(4))
    assert outline.elements("ffn") == 4 * 3 * 256 * HIDDEN
    assert Outline.from_dict(json.loads(json.dumps(outline.to_dict()))) == outline


def test_gate_and_up_of_one_expert_share_an_input(saved):
    weights = TreeModel(saved("mixtral")).weights

    def group(expert, matrix):
        return weights[f"model.layers.1.block_sparse_moe.experts.{expert}.{matrix}.weight"].input_group

    assert group(2, "w1") == group(2, "w3")
    assert len({group(2, "w1"), group(2, "w2"), group(3, "w1")}) == 3


def test_draft_layers_and_old_buffers_are_carried_over(edited):
    spare = {"model.layers.4.eh_proj.weight": "draft", "model.layers.0.self_attn.rotary_emb.inv_freq": "leftover"}
    folder = edited("glm4_moe", lambda x: x | {name: torch.ones(2) for name in spare}, num_nextn_predict_layers=1)
    weights = TreeModel(folder).weights
    assert {name: weight.role for name, weight in weights.items() if weight.is_carried_over} == spare


def test_a_tower_that_needs_another_package_is_carried_over(saved, edited):
    def with_tower(tensors):
        text = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
        return text | {"model.vision_tower.timm_model.conv_stem.conv.weight": torch.ones(2, 2)}

    if transformers.utils.is_timm_available():
        pytest.skip("timm is installed")
    text = json.loads((saved("gemma3n_text") / "config.json").read_text())
    fields = {"model_type": "gemma3n", "architectures": ["Gemma3nForConditionalGeneration"], "text_config": text}
    folder = edited("gemma3n_text", with_tower)
    (folder / "config.json").write_text(json.dumps(fields))
    check_model(saved("gemma3n_text"), TreeModel(folder))


def test_the_prefixes_of_training_wrappers_change_nothing(saved, edited):
    folder = edited("mixtral", lambda tensors: {f"module._orig_mod.{name}": x for name, x in tensors.items()})
    check_model(saved("mixtral"), TreeModel(folder))


def test_a_tied_head_may_be_stored_in_place_of_the_embedding(saved, edited):
    folder = edited("gpt2", lambda tensors: {x.replace("transformer.wte", "lm_head"): y for x, y in tensors.items()})
    model = TreeModel(folder)
    assert model.weights["lm_head.weight"].role == "embedding"
    check_model(saved("gpt2"), model)


EXPERT = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
QUERY = "model.layers.2.self_attn.q_proj.weight"


@pytest.mark.parametrize("name", [EXPERT, EXPERT.replace(".2.", ".3."), QUERY])
@pytest.mark.parametrize("damage", ["missing", "misshapen", "codes"])
def test_a_damaged_tensor_is_refused_by_name(edited, name, damage):
    def change(tensors):
        tensor = tensors.pop(name)
        return (
            tensors | {"missing": {}, "misshapen": {name: tensor[1:]}, "codes": {name: tensor.to(torch.int8)}}[damage]
        )

    with pytest.raises(TrtkitError, match=re.escape(name)):
        TreeModel(edited("mixtral", change))


def test_misnumbered_experts_are_refused(edited):
    with pytest.raises(TrtkitError, match=r"experts\.2\.w"):
        TreeModel(edited("mixtral", lambda x: {name.replace("experts.2", "experts.7"): y for name, y in x.items()}))


def test_a_layer_that_the_config_lacks_is_refused(edited):
    with pytest.raises(TrtkitError, match=r"model\.layers\.3\..* has no place"):
        TreeModel(edited("mixtral", num_hidden_layers=3))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}}, "needs the Python code in its own folder"),
        ({"model_type": "llama", "architectures": ["Mine"], "auto_map": {"AutoModel": "code.Mine"}}, "never runs"),
        ({"model_type": "mine"}, "has no mine model"),
        ({"model_type": "bert"}, "not a decoder-only"),
        ({"model_type": "t5"}, "not a decoder-only"),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "num_hidden_layers = 1,000,000,000"),
        ({"model_type": "llama", "hidden_size": "wide"}, "cannot build a llama model"),
        ({}, "must have a model_type"),
    ],
)
def test_configs_that_are_refused(fields, message):
    with pytest.raises(TrtkitError, match=message):
        outline_of(fields, "it")


def test_a_config_cannot_choose_a_kernel_from_the_hub(saved, edited):
    folder = edited("mixtral", attn_implementation="someone/kernel", _attn_implementation="someone/kernel")
    check_model(saved("mixtral"), TreeModel(folder))
