"""The digests by which a request's prefixes are found in the cache."""

from __future__ import annotations

from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.kv_cache.block_pool import BlockHash, hash_block_tokens, root_hash
from trtkit.runtime.request import Request


def prefix_hash(request: Request, index: int) -> BlockHash:
    """Of the tokens up to the end of the block at `index`, which must all be final."""
    hashes = request.block_hashes
    while (count := len(hashes)) <= index:
        parent = hashes[-1] if count else root_hash(request.cache_salt, request.lora_id)
        hashes.append(hash_block_tokens(parent, request.tokens[count * BLOCK_SIZE : (count + 1) * BLOCK_SIZE]))
    return hashes[index]


def common_prefix(first: Request, second: Request) -> int:
    """How many tokens one could reuse of the other's. A last token is never reused, since its logits are wanted."""
    blocks = (min(len(first.tokens), len(second.tokens)) - 1) // BLOCK_SIZE
    differing = (index for index in range(blocks) if prefix_hash(first, index) != prefix_hash(second, index))
    return next(differing, blocks) * BLOCK_SIZE
