from collections import Counter
from itertools import accumulate, takewhile

from hypothesis import given
from hypothesis import strategies as st

from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.kv_cache.block_pool import BlockPool, hash_block_tokens


def prefixes_of(pages):
    return list(accumulate(([page] * BLOCK_SIZE for page in pages), hash_block_tokens, initial=b""))[1:]


def match(allocator, pages):
    return [allocator.cached[prefix] for prefix in takewhile(allocator.cached.__contains__, prefixes_of(pages))]


def hold(allocator, pages):
    """The blocks of a sequence with one number a page, and how many of them were reused."""
    blocks = match(allocator, pages)
    allocator.touch(blocks)
    reused = len(blocks)
    for prefix in prefixes_of(pages)[reused:]:
        blocks.append(allocator.allocate())
        allocator.cache_block(blocks[-1], prefix)
    return blocks, reused


@given(
    script=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4) | st.integers(0, 9), min_size=10, max_size=60),
    max_idle=st.none() | st.integers(0, 4),
)
def test_a_block_is_shared_only_by_equal_prefixes_and_none_is_lost(script, max_idle):
    allocator, contents, held = BlockPool(9, max_idle), {}, []
    for action in script:
        if isinstance(action, int):
            if held:
                allocator.free(held.pop(action % len(held)), out_of_window=action > 6)
        elif len(action) <= allocator.free_blocks:
            blocks, reused = hold(allocator, action)
            assert [contents[block] for block in blocks[:reused]] == [action[: end + 1] for end in range(reused)]
            assert not any(block in other for block in blocks[reused:] for other in held)
            contents |= {block: action[: index + 1] for index, block in enumerate(blocks)}
            held.append(blocks)
        assert allocator.free_blocks == 9 - len(Counter(block for blocks in held for block in blocks))


def test_tokens_with_equal_hashes_are_told_apart():
    twin = 5 + 2**61 - 1
    assert hash(twin) == hash(5)
    allocator = BlockPool(4)
    hold(allocator, [5])
    assert hold(allocator, [twin])[1] == 0


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    allocator = BlockPool(4)
    for pages in ([1, 2], [3, 4], [1, 2], [5]):
        allocator.free(hold(allocator, pages)[0])
    assert [len(match(allocator, pages)) for pages in ([1, 2], [3, 4])] == [2, 1]


def test_a_stream_of_requests_touches_little_memory():
    allocator, touched = BlockPool(10_000, max_idle_blocks=8), set()
    for number in range(500):
        blocks = [*hold(allocator, [number, 0])[0], allocator.allocate()]
        touched.update(blocks)
        allocator.free(blocks)
    assert max(touched) < 12


def test_blocks_that_pass_through_a_window_take_little_memory_and_push_out_no_others():
    allocator, touched = BlockPool(10_000), set()
    allocator.free(hold(allocator, [-1, -2])[0])
    for number in range(1000):
        blocks = hold(allocator, [number])[0]
        touched.update(blocks)
        allocator.free(blocks, out_of_window=True)
    assert max(touched) < 140
    assert len(match(allocator, [-1, -2])) == 2
