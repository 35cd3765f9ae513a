"""Graphs of models that no family gives yet, straight from a spec and its weights."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from support.plain_ops import plain_logits
from support.specs import BASE, random_weights
from trtkit import TrtkitError
from trtkit.kernels.onnx.ops import write_graph
from trtkit.kernels.onnx.passes import profiles
from trtkit.model.formats import INT8
from trtkit.model.layers import Rope
from trtkit.model.limits import Limits
from trtkit.model.recipe import Recipe
from trtkit.model.weights import WeightInfo, inventory
from trtkit.runtime.executors.graph import GraphExecutor
from trtkit.runtime.executors.onnx_session import OnnxSession
from trtkit.runtime.step import Chunk

LIMITS = Limits(1, 64, 64)
UNEVEN = (
    replace(BASE, layers=4)
    .overriding([0], heads=4, attention_scale=0.3, rope=Rope(12, 100.0), sliding_window=24)
    .overriding([0], block="sandwich", qk_norm=True, activation="gelu_tanh", ffn_width=72)
    .overriding([1], heads=8, rope=None, block="parallel", norm="layer", qkv_bias=True, out_bias=True)
    .overriding([1], activation="gelu", gated=False, ffn_bias=True, ffn_width=300)
    .overriding([2], rope=Rope(16, interleaved=True), sliding_window=10, block="parallel_two_norms", activation="relu")
)
UNEVEN_ALIBI = replace(BASE, positions="alibi", rope=None).overriding([1], heads=4, attention_scale=0.3)


def in_memory_checkpoint(spec, weights):
    def block(name, rows=None):
        weight, chosen = weights[name], slice(rows.start, rows.stop) if rows else slice(None)
        scales = weight.scales[chosen] if weight.format.quantized else None
        return replace(weight, values=weight.values[chosen], scales=scales)

    return SimpleNamespace(
        spec=spec, inventory=inventory(spec), block=block, manifest=SimpleNamespace(recipe=Recipe("int8"))
    )


@pytest.mark.parametrize("spec", [UNEVEN, UNEVEN_ALIBI], ids=["rope", "alibi"])
def test_layers_that_differ(spec, tmp_path):
    weights, tokens = random_weights(spec, "float16", "int8"), list(range(3, 44))
    write_graph(in_memory_checkpoint(spec, weights), tmp_path, LIMITS.max_seq_len)
    session = OnnxSession(SimpleNamespace(read=lambda name: (tmp_path / name).read_bytes()), threads=1)
    executor = GraphExecutor(spec, session, profiles(spec, LIMITS), 2)
    chunks = [Chunk(0, start, tokens[start:end], [[1, 0]], wants_logits=True) for start, end in ((0, 40), (40, 41))]
    logits = np.concatenate([executor.submit([chunk])().logits[0] for chunk in chunks])
    expected = plain_logits(spec, weights, tokens, LIMITS.max_seq_len)
    assert np.abs(logits - expected).max() < 0.02 * expected.std()


@pytest.mark.parametrize("setting", [{"kv_heads": 3}, {"head_size": 64}])
def test_layers_of_another_kv_width_are_refused(setting, tmp_path):
    spec = BASE.overriding([1], **setting)
    with pytest.raises(TrtkitError, match=f"layers that differ in {min(setting)}"):
        write_graph(in_memory_checkpoint(spec, random_weights(spec)), tmp_path, 64)


def test_a_weight_that_no_node_reads_is_an_error(tmp_path):
    checkpoint = in_memory_checkpoint(BASE, random_weights(BASE))
    checkpoint.inventory["layers.1.sinks"] = WeightInfo("sinks", (6,), "bias", 1)
    with pytest.raises(TrtkitError, match=r"reads the weight layers\.1\.sinks"):
        write_graph(checkpoint, tmp_path, 64)


def test_a_format_with_known_bytes_and_another_meaning_is_refused(tmp_path):
    weights = random_weights(BASE, "float16", "int8")
    smoothed, factors = replace(INT8, has_input_factors=True), np.full(BASE.hidden_size, 2, np.float32)
    weights["layers.0.ffn.up"] = replace(weights["layers.0.ffn.up"], format=smoothed, input_factors=factors)
    with pytest.raises(TrtkitError, match="int8-awq"):
        write_graph(in_memory_checkpoint(BASE, weights), tmp_path, 64)
