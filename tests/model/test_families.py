"""Reading configs. tests/convert/test_families.py checks the arithmetic."""

import copy
import json
from dataclasses import asdict
from pathlib import Path

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from support.tiny_models import RECENT_MODELS, TINY_MODELS, skip_if_transformers_lacks
from trtkit.errors import TrtkitError
from trtkit.kernels.onnx.support import graph_obstacle
from trtkit.model.families import FAMILIES, describe
from trtkit.model.families.config import NoFamilyError
from trtkit.model.spec import ModelSpec

MODELS = TINY_MODELS | RECENT_MODELS
SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "ffn_dim",
    "layers_block_type",
)


def written(name, **changes):
    """As a person or transformers 4 would write it, with defaults left out."""
    model_type, fields = MODELS[name]
    return json.loads(json.dumps({"model_type": model_type, **fields, **changes}))


def spec_of(fields):
    return describe(fields, "the model").spec


def saved(fields):
    skip_if_transformers_lacks(fields["model_type"], fields)
    return json.loads(transformers.AutoConfig.for_model(**copy.deepcopy(fields)).to_json_string())


@pytest.mark.parametrize("name", MODELS)
def test_a_sparse_config_reads_as_the_full_one_that_transformers_saves(name):
    full = saved(written(name))
    spec = spec_of(written(name))
    assert spec == spec_of(full) == ModelSpec.from_dict(json.loads(json.dumps(asdict(spec))))


@pytest.mark.parametrize("model_type", sorted({model_type for model_type, _ in RECENT_MODELS.values()}))
def test_every_setting_but_the_sizes_has_the_default_of_transformers(model_type):
    # The one has a default that cannot run, and releases of transformers differ in the other.
    needed = {"glm4_moe": {"head_dim": 128}, "olmo3": {"rope_theta": 500000.0}}
    given = {"model_type": model_type} | needed.get(model_type, {})
    full = saved(given)
    assert spec_of(given | {key: full[key] for key in SIZES if key in full}) == spec_of(full)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5", {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]}),
        ("qwen3_next", {"hidden_act": "gelu"}),
        ("nemotron_h", {"mamba_hidden_act": "relu"}),
        ("nemotron_h_moe", {"mlp_bias": True}),
        ("granite4", {"position_embedding_type": "alibi"}),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 64}, "3": {"intermediate_size": 64}}}),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 64}}}),
        ("gemma4", {"vocab_size_per_layer_input": 100}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("opt", {"layer_norm_elementwise_affine": False}),
        ("glm4_moe_lite", {"attention_bias": True}),
        ("ernie4_5_moe", {"use_bias": True}),
        ("olmo2", {"per_layer_config": {"1": {"intermediate_size": 64}}}),
    ],
)
def test_a_variant_that_the_decoder_lacks_is_left_to_transformers(name, changes):
    with pytest.raises(NoFamilyError) as refusal:
        spec_of(written(name, **changes))
    assert [refusal.value.setting] == list(changes)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, "has no family. Model types that have one: llama, mistral"),
        ("llama", {"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM .* an encoder"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"hidden_size": "128"}, 'hidden_size is "128", and it must be a whole number'),
        ("llama", {"num_hidden_layers": 10**9}, "from 1 to 4096"),
        ("llama", {"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ("llama", {"hidden_act": "relu2"}, 'hidden_act is "relu2"'),
        ("llama", {"is_causal": False}, "only true is supported"),
        ("llama", {"rope_scaling": {"type": "mrope"}}, 'rope_type is "mrope"'),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "alpha": 9}}, "RoPE setting alpha"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2, "truncate": False}}, "truncate is false"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, "layer_types is"),
        ("mixtral", {"num_experts_per_tok": 5}, "cannot choose 5 of 4"),
        ("qwen3_moe", {"mlp_only_layers": "0"}, "mlp_only_layers"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("deepseek_v3", {"n_group": 3}, "8 experts cannot form 3 groups"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "4 value heads cannot share 3 key heads"),
        ("qwen3_5", {"layer_types": ["linear_attention"]}, "a list of 3 names"),
        ("nemotron_h", {"hybrid_override_pattern": "M-X"}, "must have M, ., - or E"),
        ("nemotron_h", {"n_groups": 3}, "8 Mamba heads cannot form 3 groups"),
        ("granite4", {"time_step_limit": [0, "inf"]}, 'time_step_limit is "inf"'),
        ("gemma4", {"num_kv_shared_layers": 3}, "leaves no full_attention layer"),
        ("smollm3", {"no_rope_layers": [1]}, "0 or 1 for each of 2 layers"),
    ],
)
def test_what_is_not_understood_is_refused(name, changes, message):
    with pytest.raises(TrtkitError, match=message):
        spec_of(written(name, **changes))


@settings(max_examples=1500)
@given(
    st.sampled_from([(name, key) for name in MODELS for key in written(name)]),
    st.sampled_from([None, 0, 1, -1, 3, 0.5, 10**400, float("nan"), True, "", "x", [], [1], {}, {"type": 1}]),
)
def test_no_value_of_any_setting_ends_in_a_traceback(setting, value):
    name, key = setting
    try:
        assert spec_of(written(name) | {key: value}).head_size > 0
    except TrtkitError as error:
        assert "the model" in str(error)


def test_yarn_added_to_a_config_extends_its_positions():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert spec_of(written("qwen3", rope_scaling=scaling)).max_positions == 2048


def test_dynamic_scaling_is_plain_rope_within_the_models_positions():
    assert spec_of(written("llama", rope_scaling={"type": "dynamic", "factor": 2.0})) == spec_of(written("llama"))


def test_the_first_gemma_release_means_the_tanh_form_of_gelu():
    assert spec_of(written("gemma", hidden_act="gelu", hidden_activation=None)).activation == "gelu_tanh"


def test_chatglm_does_not_guess_what_rope_ratio_means():
    fields = json.loads((Path(__file__).parents[1] / "convert/golden/chatglm.json").read_text())["hf_config"]
    fields["padded_vocab_size"] = 65024
    with pytest.raises(TrtkitError, match='Add "chatglm_version"'):
        spec_of(fields)
    assert spec_of(fields | {"_name_or_path": "THUDM/chatglm2-6b"}).rope.factor == 50
    assert spec_of(fields | {"_name_or_path": "THUDM/chatglm3-6b-32k"}).rope.base == 500000


def usual_spec(model_type):
    name = next((name for name, (kind, _) in MODELS.items() if kind == model_type), None)
    if name:
        return spec_of(written(name))
    golden = Path(__file__).parents[1] / "convert/golden" / f"{model_type.replace('deepseek', 'deepseek_v1')}.json"
    return spec_of(json.loads(golden.read_text())["hf_config"] | {"chatglm_version": "chatglm3"})


def rank_files_table():
    rows = ["| Family | `model_type` | TensorRT-LLM's engine backend | `tensorrt` |", "|---|---|---|---|"]
    for family in (family for family in FAMILIES.values() if not family.keeps_hf_layout):
        trtllm = family.trtllm
        limits = ["not with " + " or ".join(trtllm.gaps)] * bool(trtllm.gaps) + ["no `--pp`"] * (not trtllm.pipelines)
        status = f"no: {trtllm.never}" if trtllm.never else "; ".join([f"as `{trtllm.architecture}`", *limits])
        obstacle = graph_obstacle(usual_spec(family.model_type))
        rows.append(
            f"| {family.title} | `{family.model_type}` | {status} | {f'no: {obstacle}' if obstacle else 'yes'} |"
        )
    return "\n".join(rows)


def hf_layout_table():
    rows = ["| Family | `model_type` | `tensorrt` |", "|---|---|---|"]
    for family in (family for family in FAMILIES.values() if family.keeps_hf_layout):
        has_graph = "no" if graph_obstacle(usual_spec(family.model_type)) else "yes"
        rows.append(f"| {family.title} | `{family.model_type}` | {has_graph} |")
    return "\n".join(rows)


@pytest.mark.parametrize("table", [rank_files_table, hf_layout_table])
def test_the_documented_tables_are_the_family_table(table):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    assert f"\n\n{table()}\n\n" in page, f"docs/models.md should hold:\n\n{table()}"
