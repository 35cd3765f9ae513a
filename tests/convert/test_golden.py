"""Checkpoints against those of TensorRT-LLM's own converters."""

import hashlib
import json
import re

import pytest
from safetensors.numpy import load_file

from support.golden import GOLDEN, save_golden_model
from trtkit.convert import convert

CASES = [(family, case) for family, golden in GOLDEN.items() for case in golden["cases"]]

# Keys that trtkit leaves out because TensorRT-LLM gives them these values by itself.
DEFAULTS = {"rotary_base": 10000.0, "sparse_mixer_epsilon": 0.01} | dict.fromkeys(
    (
        "attention_multiplier", "embedding_multiplier", "residual_multiplier", "output_multiplier_scale", "rotary_pct",
        "use_input_layernorm_in_first_layer", "use_last_layernorm", "num_labels", "decoder_sparse_step",
        "device_limited_routed_scaling_factor",
    ),
    1,
)  # fmt: skip
# Keys that it derives from others, or ignores.
DERIVED = {"rotary_embedding_dim", "inter_layernorms", "tie_word_embeddings"}


def assert_agrees(ours, theirs):
    for key, value in ours.items():
        if isinstance(value, dict):
            assert_agrees(value, theirs[key])
        else:
            assert value == pytest.approx(theirs.get(key, DEFAULTS.get(key))), key
    for key in theirs.keys() - ours.keys() - DERIVED:
        value = theirs[key]["num_experts"] if key == "moe" else theirs[key]
        assert value == DEFAULTS[key] if key in DEFAULTS else not value, key


@pytest.mark.parametrize(("family", "case"), CASES)
def test_tensors_and_config_equal_those_of_tensorrt_llm(family, case, tmp_path):
    expected = GOLDEN[family]["cases"][case]
    save_golden_model(family, tmp_path)

    output = convert(tmp_path, tmp_path / "out", **{kind: int(size) for kind, size in re.findall(r"(.p)(\d)", case)})

    assert len(list(output.glob("rank*"))) == len(expected["ranks"])
    for rank, hashes in enumerate(expected["ranks"]):
        stored = load_file(output / f"rank{rank}.safetensors")
        found = {k: [list(v.shape), v.dtype.name, hashlib.sha256(v.tobytes()).hexdigest()] for k, v in stored.items()}
        assert found == hashes
    assert_agrees(json.loads((output / "config.json").read_text()), expected["config"])
