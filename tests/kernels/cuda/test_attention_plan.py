from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton")

from support.specs import BASE
from trtkit.kernels.cuda.attention import kernel as attention
from trtkit.kernels.cuda.attention.plan import attention_planners
from trtkit.kernels.cuda.decoder import graph_size
from trtkit.kernels.cuda.launch import Card
from trtkit.runtime.step import Chunk, pack

LLAMA_8B = replace(BASE, heads=32, kv_heads=8, head_size=128)


@pytest.fixture(autouse=True, scope="module")
def h100():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "card", lambda: Card(90, 132, 227 * 1024))
        yield


def batch_of(requests):
    return pack([Chunk(0, start, [0] * count, [[0] * ((start + count) // 32 + 1)]) for start, count in requests])


@given(
    st.sampled_from([LLAMA_8B, replace(LLAMA_8B, heads=71, kv_heads=1), replace(LLAMA_8B, sliding_window=300)]),
    st.lists(st.tuples(st.integers(0, 9000), st.sampled_from([1, 1, 2, 16, 17, 33, 200])), min_size=1, max_size=40),
)
def test_tiles_cover_each_row_and_split_once_and_fit_a_graph(spec, requests):
    ([planner], _), batch, layer = attention_planners(spec, 2), batch_of(requests), spec.attention(0)
    tiles = planner.plan(batch)
    room = planner.largest(graph_size(len(batch.tokens)), prefill=len(tiles.prefill) > 0)
    assert all(len(part) <= most for part, most in zip(tiles, room, strict=True))

    group, covered = attention.group_size(layer), Counter()
    for part, decoding in ((tiles.decode, True), (tiles.prefill, False)):
        rows = attention.choose_tiling(layer, 2, decoding).rows
        for token, first_row, count, *_ in part[part[:, 5] == 0].tolist():
            covered.update(range(token * group + first_row, token * group + min(first_row + rows, count * group)))
    assert covered == Counter(range(len(batch.tokens) * group))

    is_split = tiles.decode[:, 6] > 1
    assert not is_split[2 * attention.tiles_to_fill_card(layer) :].any()  # there is no room for their results
    assert tiles.decode[is_split, 5].tolist() == [split for at in tiles.merges for split in range(tiles.decode[at, 6])]


def test_one_long_request_among_many_short_ones_is_split():
    [planner], _ = attention_planners(LLAMA_8B, 2)
    tiles = planner.plan(batch_of([*31 * [(200, 1)], (8191, 1)]))
    assert len(tiles.merges) == 1 and (tiles.decode[:, 3] / tiles.decode[:, 6]).max() < 400


def test_only_another_shape_of_tile_costs_another_plan():
    spec = replace(LLAMA_8B, layers=4).with_windows((300, 0, 0, 0)).overriding([1], rope=None, attention_softcap=5.0)
    assert attention_planners(spec, 2)[1] == [0, 0, 0, 0]
    assert attention_planners(spec.overriding([1, 3], kv_heads=2), 2)[1] == [0, 1, 0, 1]
