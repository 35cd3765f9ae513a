import json

import numpy as np
import pytest

from support.specs import SPECS
from support.tiny_models import TINY_MODELS, save_tiny_model
from trtkit.errors import TrtkitError
from trtkit.kernels.panels import check_packed
from trtkit.measure import bench
from trtkit.measure.benchmark import step_bytes
from trtkit.measure.random_weights import random_weights
from trtkit.measure.speed import summarize
from trtkit.model.recipe import Recipe


def test_rates_and_latencies_come_from_the_token_times():
    speed = summarize([[1.0, 2.0, 2.5], [2.0, 2.5, 3.0]], input_len=10)
    assert (speed.prefill_tokens_per_s, speed.decode_tokens_per_s, speed.output_tokens_per_s) == (10, 3, 2)
    assert (speed.first_token_ms_median, speed.between_tokens_ms_median) == (1500, 500)


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("recipe", [Recipe(), Recipe("int8"), Recipe("fp8", "all")], ids=str)
def test_random_weights_are_what_an_engine_would_hold(name, recipe):
    weights = random_weights(SPECS[name], recipe)
    check_packed(SPECS[name], weights)
    assert (weights["head"].scales is not None) == (recipe.layers == "all")
    assert not np.shares_memory(weights["layers.0.out"].values, weights["layers.1.out"].values)


def test_a_step_reads_only_the_chosen_experts():
    spec = SPECS["experts"]
    weights = random_weights(spec, Recipe("int8"))
    experts = sum(weight.values.nbytes for name, weight in weights.items() if ".experts." in name)
    assert step_bytes(spec, weights, 10**4, 0) - step_bytes(spec, weights, 1, 0) == pytest.approx(experts * 4 / 6)


def test_a_config_alone_is_enough_for_random_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_MODELS["mixtral"][1] | {"model_type": "mixtral"}))
    result = bench(tmp_path, random_weights=True, concurrency=3, input_len=40, output_len=4, runs=1)
    assert result.recipe == str(Recipe("int8", "ffn"))
    assert result.decode_tokens_per_s > 0 and result.decode_share_of_bandwidth >= 0
    with pytest.raises(TrtkitError, match="only 512 positions"):
        bench(tmp_path, random_weights=True, input_len=512)


def test_a_model_is_built_and_timed(tmp_path):
    result = bench(save_tiny_model("llama", tmp_path), quant="none", input_len=8, output_len=4, runs=1)
    assert result.recipe == "not quantized" and result.first_token_ms_median > 0
