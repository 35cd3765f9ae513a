import json

import numpy as np
import pytest
from typer.testing import CliRunner

from support.specs import SPECS
from support.tiny_models import TINY_MODELS, save_tiny_model
from trtkit.bench import benchmark
from trtkit.bench.benchmark import step_bytes
from trtkit.bench.hardware import Hardware
from trtkit.bench.random_weights import random_weights
from trtkit.cache import engine_for
from trtkit.cli import app
from trtkit.errors import TrtkitError
from trtkit.export import export_onnx
from trtkit.kernels.panels import check_packed
from trtkit.measure import bench
from trtkit.measure.speed import summarize
from trtkit.model.recipe import Recipe


@pytest.fixture(autouse=True)
def brief_bandwidth_measure(monkeypatch):
    monkeypatch.setattr("trtkit.bench.bandwidth._BYTES", 2**20)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"))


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


def test_a_model_is_built_and_timed(llama):
    words = ["bench", str(llama), "--quant", "none", "--input-len", "8", "--output-len", "4", "--runs", "1", "--json"]
    result = json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)
    assert result["recipe"] == "not quantized" and result["peak_memory_mb"] >= 0
    assert 0 < result["first_token_ms_median"] <= result["first_token_ms_p99"]
    assert 0 < result["between_tokens_ms_median"] <= result["between_tokens_ms_p99"]


@pytest.mark.parametrize(("name", "kv_cache", "element_bytes"), [("mixtral", "auto", 2), ("llama", "int8", 1)])
def test_the_kv_cache_is_counted_in_the_type_that_the_cpu_keeps(name, kv_cache, element_bytes, tmp_path, monkeypatch):
    counted, count = [], benchmark.kv_bytes_read
    monkeypatch.setattr(benchmark, "kv_bytes_read", lambda *given: counted.append(count(*given)) or counted[-1])
    model = save_tiny_model(name, tmp_path / "model")
    bench(model, random_weights=True, kv_cache=kv_cache, device="cpu", input_len=8, output_len=4, runs=1)
    config = json.loads((model / "config.json").read_text())
    width = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    assert counted == [10 * config["num_hidden_layers"] * 2 * width * element_bytes]


def test_speculation_has_no_share_of_bandwidth(llama):
    engine = engine_for(llama, quant="none")
    result = bench(engine, draft=engine, prompt_lookup=True, input_len=8, output_len=12, runs=1)
    assert result.decode_tokens_per_s > 0 and result.decode_share_of_bandwidth is None


def test_a_graph_is_timed_the_same_way(llama, tmp_path):
    result = bench(
        export_onnx(llama, tmp_path / "graph", quant="none"),
        concurrency=2,
        input_len=8,
        output_len=4,
        runs=1,
        threads=1,
    )
    assert result.backend == "onnx" and result.decode_tokens_per_s > 0
    with pytest.raises(TrtkitError, match="no 8-bit KV cache"):
        bench(tmp_path / "graph", kv_cache="int8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_len": 1}, "at least 2"),
        ({"threads": 0}, "at least 1"),
        ({"kv_cache": "int4"}, "Unknown KV cache format"),
        ({"concurrency": 10**6}, "from 1 to 16,384"),
        ({"input_len": 10**5}, "positions"),
        ({"random_weights": True, "prompt_lookup": True}, "without speculation"),
    ],
)
def test_bad_options_are_refused(llama, options, message):
    with pytest.raises(TrtkitError, match=message):
        bench(llama, quant="none", **options)


def test_memory_is_what_the_process_holds():
    hardware = Hardware.of("cpu", 1)
    before = hardware.memory_in_use()
    with hardware.memory_samples() as samples:
        held = np.ones(10**8, np.uint8)
    assert max(samples) - before == pytest.approx(held.nbytes, rel=0.2)
