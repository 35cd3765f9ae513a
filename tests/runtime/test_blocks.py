from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.blocks import BlockAllocator


def tokens_of(pages):
    return [page for page in pages for _ in range(BLOCK_SIZE)]


def hold(allocator, pages):
    """The blocks of a sequence with one number a page, and how many of them were reused."""
    blocks, prefix = allocator.match(tokens_of(pages), len(pages) * BLOCK_SIZE)
    allocator.share(blocks)
    reused = len(blocks)
    for page in pages[reused:]:
        blocks.append(allocator.allocate())
        prefix = allocator.publish(blocks[-1], prefix, tokens_of([page]))
    return blocks, reused


@given(
    script=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4) | st.integers(0, 9), min_size=10, max_size=60),
    max_idle=st.none() | st.integers(0, 4),
)
def test_a_block_is_shared_only_by_equal_prefixes_and_none_is_lost(script, max_idle):
    allocator, contents, held = BlockAllocator(9, max_idle), {}, []
    for action in script:
        if isinstance(action, int):
            if held:
                allocator.release(held.pop(action % len(held)))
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
    allocator = BlockAllocator(4)
    hold(allocator, [5])
    assert hold(allocator, [twin])[1] == 0


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    allocator = BlockAllocator(4)
    for pages in ([1, 2], [3, 4], [1, 2], [5]):
        allocator.release(hold(allocator, pages)[0])
    assert [len(allocator.match(tokens_of(pages), 64)[0]) for pages in ([1, 2], [3, 4])] == [2, 1]


def test_a_stream_of_requests_touches_little_memory():
    allocator, touched = BlockAllocator(10_000, max_idle_blocks=8), set()
    for number in range(500):
        blocks = [*hold(allocator, [number, 0])[0], allocator.allocate()]
        touched.update(blocks)
        allocator.release(blocks)
    assert max(touched) < 12
