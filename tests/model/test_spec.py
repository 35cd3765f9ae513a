import json
from dataclasses import asdict, replace

import pytest

from trtkit.model.cache_spec import CacheGroup, groups_by_window, one_group
from trtkit.model.layers import Experts, Mla, Rope
from trtkit.model.spec import ModelSpec

SPEC = ModelSpec("test", 200, 128, 4, 4, 2, 32, 256, 512, 32**-0.5, rope=Rope(32), experts=Experts(4, 2, 64))


def test_of_two_overrides_the_later_holds_and_survives_json():
    spec = SPEC.overriding([0, 1, 2], experts=None, rope=Rope(16)).overriding([1], experts=SPEC.experts, heads=8)
    assert [bool(layer.ffn.experts) for layer in spec.layer_specs] == [False, True, False, True]
    assert [(x.mixer.heads, x.mixer.rope.dims) for x in spec.layer_specs] == [(4, 16), (8, 16), (4, 16), (4, 32)]
    assert ModelSpec.from_dict(json.loads(json.dumps(asdict(spec)))) == spec


def test_what_changes_nothing_is_no_override():
    assert SPEC.overriding([1], heads=4).overriding([], heads=8).with_windows([0] * 4) == SPEC
    assert SPEC.with_windows([0, 8, 0, 8]).with_windows([24] * 4) == replace(SPEC, sliding_window=24)


def test_layers_cannot_differ_in_a_setting_of_the_whole_model():
    with pytest.raises(ValueError, match="hidden_size"):
        SPEC.overriding([0], hidden_size=64)


def test_kv_bytes_of_released_models():
    """Llama 3 8B caches 128 KiB a token, and DeepSeek V3 576 values a layer on every rank."""
    llama = replace(SPEC, layers=32, heads=32, kv_heads=8, head_size=128)
    assert sum(cache.bytes_per_token(2) for cache in llama.caches) == 128 * 1024
    assert [llama.caches[0].on_rank(tp).heads for tp in (1, 4, 16)] == [8, 2, 1]
    deepseek = replace(SPEC, heads=128, kv_heads=128, head_size=192, rope=Rope(64), mla=Mla(1536, 512, 128, 128))
    assert deepseek.caches[0].on_rank(8).elements_per_token == 576


def test_a_window_that_no_request_can_fill_needs_no_group():
    caches = SPEC.with_windows([24, 0, 100, 24]).caches
    assert groups_by_window(caches, 512) == [CacheGroup((1,), 0), CacheGroup((2,), 100), CacheGroup((0, 3), 24)]
    assert groups_by_window(caches, 100) == [CacheGroup((1, 2), 0), CacheGroup((0, 3), 24)]
    assert (one_group(caches).window, one_group(caches[2:]).window) == (0, 100)
