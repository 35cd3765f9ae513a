from dataclasses import replace

from support.specs import BASE, CPU_SPECS, RECURRENT_SPECS
from trtkit.model.costs import attention_flops, costs, kv_bytes_per_token, kv_bytes_read
from trtkit.model.kv_format import AUTO_KV
from trtkit.model.layers import Experts, Rope
from trtkit.model.weights import inventory


def test_the_parameters_of_gpt_oss_20b():
    """20.91 billion, of which 3.61 are active if the embedding is left out."""
    spec = replace(
        BASE, vocab_size=201088, hidden_size=2880, layers=24, heads=64, kv_heads=8, head_size=64, rope=Rope(64),
        qkv_bias=True, out_bias=True, attention_sinks=True, experts=Experts(32, 4, 2880, bias=True, router_bias=True),
    )  # fmt: skip
    parts = costs(spec, inventory(spec).values()).values()
    assert round(sum(part.parameters for part in parts) / 1e9, 2) == 20.91
    assert round((sum(part.active_parameters for part in parts) - 201088 * 2880) / 1e9, 2) == 3.61


def test_a_shared_cache_is_kept_once_and_read_twice():
    shared = BASE.overriding([1], kv_source=0)
    assert 2 * kv_bytes_per_token(shared.caches, AUTO_KV) == kv_bytes_per_token(BASE.caches, AUTO_KV)
    assert kv_bytes_read(shared.caches_read, [2, 2], 50) == kv_bytes_read(BASE.caches, [2, 2], 50)
    assert attention_flops(shared, 50) == attention_flops(BASE, 50)


def test_a_recurrence_costs_the_same_at_any_length():
    spec = replace(RECURRENT_SPECS["delta_net"], layers=1)
    assert attention_flops(spec, 1) == attention_flops(spec, 1000) == 7 * 6 * 24 * 40


def test_only_an_ffn_counts_as_one():
    for spec in RECURRENT_SPECS["delta_net"], CPU_SPECS["shared_kv"]:
        assert costs(spec, inventory(spec).values())["ffn"].parameters == spec.layers * 3 * 96 * 168
