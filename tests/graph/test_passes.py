"""How a step is divided among runs of the graph."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.specs import BASE
from trtkit.kernels.onnx.passes import (
    NOWHERE,
    Size,
    input_shapes,
    kv_width,
    max_blocks,
    padded_vocabulary,
    passes,
    profiles,
    table_names,
)
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.runtime.step import Chunk, pack

WINDOW = 40
SPEC = BASE.with_windows((WINDOW, 0))
PROFILES = [Size(3, 50, 16), Size(4, 1, 16), Size(12, 1, 4)]


def batch_of(requests):
    chunks = [
        Chunk(slot, start, list(range(count)), [[1000 * slot + page for page in range(300)]], wants_logits=wanted)
        for slot, (start, count, wanted) in enumerate(requests)
    ]
    return pack(chunks)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 380), st.just(1) | st.integers(1, 130), st.booleans()), min_size=1, max_size=12)
)
def test_each_token_runs_once_in_order_within_a_profile_and_sees_its_pages(requests):
    batch, done, logit_rows = batch_of(requests), [start for start, _, _ in requests], []
    for one in passes(SPEC, batch, PROFILES):
        largest = input_shapes(SPEC, next(profile for profile in PROFILES if profile.holds(one.size)))
        assert largest.keys() == one.inputs.keys()
        assert all(np.less_equal(one.inputs[name].shape, shape).all() for name, shape in largest.items())
        positions = one.inputs["positions"].ravel()
        for cell, slot in zip(one.cells, one.slots, strict=True):
            (owner, place), (row, column) = divmod(slot, 1000 * BLOCK_SIZE), divmod(cell, one.size.tokens)
            assert place == positions[cell] == done[owner]
            done[owner] += 1
            for window in (0, WINDOW) if column == 0 else ():
                blocks, starts = (one.inputs[name][row] for name in table_names(window))
                seen = list(range(max(0, place - window + 1) // BLOCK_SIZE if window else 0, -(-place // BLOCK_SIZE)))
                assert (blocks[starts != NOWHERE] - 1000 * owner).tolist() == seen
                assert starts[starts != NOWHERE].tolist() == [page * BLOCK_SIZE for page in seen]
        wanted = one.inputs["logit_rows"][: len(one.logit_order)]
        assert (positions[wanted] == batch.positions[batch.logit_rows[one.logit_order]]).all()
        logit_rows += one.logit_order.tolist()
    assert done == [start + count for start, count, _ in requests]
    assert sorted(logit_rows) == list(range(len(batch.logit_rows)))


def test_a_prompt_among_decoding_requests_pads_nothing():
    batch = batch_of([(500, 1, True)] * 200 + [(0, 1000, False)])
    found = passes(SPEC, batch, profiles(SPEC, Limits(256, 8192, 8192)))
    assert [one.size for one in found] == [Size(200, 1, 16), Size(1, 1000, 1)]


def test_one_long_request_does_not_make_the_short_ones_copy_its_length():
    batch = batch_of([(8000, 1, True)] + [(60, 1, True)] * 200)
    found = passes(SPEC, batch, profiles(SPEC, Limits(256, 8192, 8192)))
    assert [one.size for one in found] == [Size(200, 1, 2), Size(1, 1, 250)]


@pytest.mark.parametrize("limits", [Limits(1, 1, 1), Limits(256, 8192, 8192), Limits(2**14, 2**17, 2**17)])
def test_no_tensor_passes_the_size_that_tensorrt_allows(limits):
    spec = replace(BASE, vocab_size=262145, heads=64, kv_heads=64, head_size=128, positions="alibi", rope=None)
    assert limits.blocks_per_request <= max_blocks(spec, limits) < 2**31 / (BLOCK_SIZE * kv_width(spec))
    for requests, tokens, pages in profiles(spec, limits):
        keys = pages * BLOCK_SIZE + tokens
        assert 0 < requests * max(tokens * padded_vocabulary(spec), keys * kv_width(spec), 64 * tokens * keys) < 2**31
