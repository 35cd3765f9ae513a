"""The GPU's kernels and the ONNX graph refuse each setting that only the CPU kernels compute."""

from dataclasses import replace

import pytest

from support.specs import BASE
from trtkit.errors import TrtkitError
from trtkit.kernels.cpu.support import SETTINGS
from trtkit.kernels.cuda.support import CUDA_SETTINGS, check_cuda_support
from trtkit.kernels.onnx.support import graph_obstacle
from trtkit.model.layers import Experts, GatedDeltaNet, Mamba2, Rope
from trtkit.model.spec import LAYER_SETTINGS

ONLY_ON_A_CPU = [
    *(("block", block) for block in ("output_norms", "post_ln")),
    *(("activation", activation) for activation in ("relu2", "clamped_swiglu")),
    *((name, False) for name in ("has_mixer", "has_ffn", "final_norm", "rope.truncate")),
    *((name, True) for name in ("wide_qk_norm", "value_norm", "keys_as_values", "attention_sinks", "attention_gate")),
    *((f"experts.{name}", True) for name in ("bias", "router_bias", "biased_choice", "learned_scales", "own_norms")),
    *((name, 8) for name in ("embedding_size", "layer_embedding_size", "rope.still_pairs", "experts.latent_size")),
    *((name, 0.5) for name in ("swiglu_limit", "swiglu_alpha", "rope.query_scaling_beta", "experts.logit_scale")),
    ("norm", "layer_no_bias"),
    ("layer_scalar", True),
    ("kv_source", 0),
    ("delta_net", GatedDeltaNet(2, 4, 16, 16)),
    ("mamba", Mamba2(4, 16, 1, 16)),
]


@pytest.mark.parametrize(("setting", "value"), ONLY_ON_A_CPU)
def test_a_setting_is_declined_in_all_layers_or_in_one(setting, value):
    name, _, field = setting.partition(".")
    if field:
        value = replace({"rope": BASE.rope, "experts": Experts(4, 2, 64)}[name], **{field: value})
    specs = [replace(BASE, **{name: value})]
    if name in LAYER_SETTINGS:
        specs.append(BASE.overriding([1], **{name: value}))
    for spec in specs:
        with pytest.raises(TrtkitError, match=setting):
            check_cuda_support(spec)
        assert name in graph_obstacle(spec).cause


def test_that_list_is_complete():
    names = {name.removeprefix("overrides.") for name in SETTINGS.keys() - CUDA_SETTINGS.keys()}
    listed = {setting for setting, _ in ONLY_ON_A_CPU}
    assert {name for name in names if name.split(".")[0] not in listed} <= listed


@pytest.mark.parametrize(
    "spec",
    [
        BASE.overriding([1], rope=None),
        replace(BASE, rope=Rope(32, interleaved=True), qkv_bias=True),
        replace(BASE, block="parallel_two_norms", norm="layer", rope=Rope(8), activation="gelu", gated=False),
    ],
    ids=["smollm3", "ernie4_5", "gpt_neox"],
)
def test_a_newer_family_without_new_arithmetic_is_accepted(spec):
    check_cuda_support(spec)
    assert graph_obstacle(spec) is None
