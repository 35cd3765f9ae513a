"""The graph's inputs and outputs, and how a step's tokens are divided among runs of the graph.

TensorRT's attention takes no ragged batch. So a run, here called a pass, takes a rectangle of requests and tokens, and
only requests of like size share one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.batch import Batch
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import weight_name

GRAPH_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
PLAN_FILE = "model.plan"
LOGITS = "logits"  # float32 [logit_rows, vocabulary]
NEW_KV = "new_kv"  # float16 [pools, requests, tokens, kv_width]: what the caller must write into the pools
NOWHERE = 2**30  # the position of a page that only pads a table: after every query

_MOST_VALUES = 2**31 - 1  # in one of TensorRT's tensors
_COPIED_VALUES = 2**29  # of one layer's cache in a pass, since attention reads a copy
_MASK_VALUES = 2**27
_ONE_TOKEN_PAGES = 512  # TensorRT-RTX has no attention kernel for a profile of one query and 32,769 keys
_PROMPT_TOKENS = 1024  # of one request in a pass
_PROMPT_REQUESTS = 8
_FREE_PADDING = 64  # tokens, which cost less than another pass over the weights would
_FREE_PAGES = 1024

Ints = NDArray[np.int32]


class Size(NamedTuple):
    requests: int
    tokens: int  # of each request
    pages: int  # already in the cache, for each request

    def __str__(self) -> str:
        return f"{self.requests:,} x {self.tokens:,} new tokens, after up to {self.pages * BLOCK_SIZE:,}"

    def holds(self, other: Size) -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


@dataclass(frozen=True)
class Pass:
    size: Size
    inputs: dict[str, Ints]  # all but the pools
    cells: Ints  # where the real tokens are in the rectangle, counted row by row
    slots: Ints  # the cache slot of each
    logit_order: Ints  # which of the batch's logit rows the first rows of the output are


def kv_width(spec: ModelSpec) -> int:
    """Of a token's keys, or its values. It is the same in every layer, because `NEW_KV` is one tensor."""
    [width] = {cache.heads * cache.key_size for cache in spec.caches}
    return width


def attention_scope(layer: int) -> str:
    """What the names of a layer's attention nodes start with. Most other nodes are named after their weight."""
    return weight_name("attention", layer)


def padded_vocabulary(spec: ModelSpec) -> int:
    """TensorRT does not fuse dequantization with a GEMM of an odd width."""
    return spec.vocab_size + -spec.vocab_size % 16


def pool_names(spec: ModelSpec) -> list[str]:
    """Inputs of float16 [blocks, BLOCK_SIZE, kv_width], which the graph only reads."""
    return [f"{kind}.{layer}" for layer in range(spec.layers) for kind in ("keys", "values")]


def windows_of(spec: ModelSpec) -> list[int]:
    return sorted({cache.window for cache in spec.caches})


def table_names(window: int) -> tuple[str, str]:
    """The inputs that give the blocks which layers with this window see, and the position at which each starts."""
    prefix = f"window{window}_" if window else ""
    return f"{prefix}pages", f"{prefix}page_starts"


def input_shapes(spec: ModelSpec, size: Size) -> dict[str, tuple[int, ...]]:
    """The largest that each input but the pools can be in a pass of this size."""
    rectangle = (size.requests, size.tokens)
    shapes = {"tokens": rectangle, "positions": rectangle, "logit_rows": (size.requests * size.tokens,)}
    for window in windows_of(spec):
        pages = min(size.pages, -(-window // BLOCK_SIZE) + 1) if window else size.pages
        shapes |= dict.fromkeys(table_names(window), (size.requests, pages))
    return shapes


def max_blocks(spec: ModelSpec, limits: Limits) -> int:
    return min(limits.usable_blocks, _MOST_VALUES // (BLOCK_SIZE * kv_width(spec)))


def profiles(spec: ModelSpec, limits: Limits) -> list[Size]:
    """The largest passes: prompts, some long requests decoding, and many short ones.

    TensorRT reserves memory for a profile at its largest in every direction at once, so one would not do.
    """
    attentions = list(spec.attentions.values())
    pages = limits.blocks_per_request
    page_budget = _COPIED_VALUES // (BLOCK_SIZE * max(cache.elements_per_token for cache in spec.caches))
    logit_rows = _MOST_VALUES // padded_vocabulary(spec)
    requests = min(limits.max_batch_size, logit_rows // 2, page_budget)

    # TensorRT's attention kernel for one query takes only such heads. With two tokens, it uses its kernel for prompts.
    has_decode_kernel = all(attention.heads >= 4 and attention.head_size % 8 == 0 for attention in attentions)
    fewest = 1 if has_decode_kernel else 2
    short = Size(requests, fewest, min(pages, page_budget // requests, _ONE_TOKEN_PAGES))
    long = Size(min(requests, max(1, page_budget // pages)), fewest if pages <= _ONE_TOKEN_PAGES else 2, pages)

    mask_heads = max(attention.heads if attention.alibi else 1 for attention in attentions)
    pass_tokens = min(logit_rows, _MASK_VALUES // (pages * BLOCK_SIZE * mask_heads))
    tokens = max(long.tokens, min(limits.max_num_tokens, limits.max_seq_len, _PROMPT_TOKENS, pass_tokens))
    prompts = Size(min(long.requests, _PROMPT_REQUESTS, max(1, pass_tokens // tokens)), tokens, pages)

    # Each profile adds to the time of a build, so the last must save more than one pass.
    needs_short = requests > 2 * long.requests or long.tokens > fewest
    return list(dict.fromkeys([prompts, long, short] if needs_short else [prompts, long]))


class _Span(NamedTuple):
    """The tokens of one request that go in one pass."""

    request: int
    row: int  # of its first token, in the batch
    start: int  # that token's position
    tokens: int

    @property
    def pages(self) -> int:
        return max(1, -(-self.start // BLOCK_SIZE))


def passes(spec: ModelSpec, batch: Batch, largest: Sequence[Size]) -> Iterator[Pass]:
    """Each fits one of `largest`. They must run in order, each after the keys and values of the last are written."""
    longest = max(size.tokens for size in largest)
    starts, ends = batch.query_starts[:-1].tolist(), batch.query_starts[1:].tolist()
    for offset in range(0, int(np.diff(batch.query_starts).max()), longest):
        spans = [
            _Span(request, start + offset, int(batch.positions[start + offset]), min(longest, end - start - offset))
            for request, (start, end) in enumerate(zip(starts, ends, strict=True))
            if start + offset < end
        ]
        for size, group in _groups(spans, largest):
            yield _pass(spec, batch, size, group)


def _groups(spans: list[_Span], largest: Sequence[Size]) -> Iterator[tuple[Size, list[_Span]]]:
    """Padding stays below a pass's real tokens and pages, beyond a small allowance."""
    group: list[_Span] = []
    size, tokens, pages = Size(0, 0, 0), 0, 0
    for span in sorted(spans, key=lambda span: (span.tokens, span.start)):
        grown = Size(len(group) + 1, span.tokens, max(size.pages, span.pages))
        is_tight = (
            grown.requests * grown.tokens <= 2 * (tokens + span.tokens) + _FREE_PADDING
            and grown.requests * grown.pages <= 2 * (pages + span.pages) + _FREE_PAGES
        )
        if group and not (is_tight and any(profile.holds(grown) for profile in largest)):
            yield size, group
            group, grown, tokens, pages = [], Size(1, span.tokens, span.pages), 0, 0
        group.append(span)
        size, tokens, pages = grown, tokens + span.tokens, pages + span.pages
    yield size, group


def _pass(spec: ModelSpec, batch: Batch, size: Size, group: list[_Span]) -> Pass:
    requests, first_rows, starts, counts = np.array(group, np.int32).T[..., None]
    columns = np.arange(size.tokens, dtype=np.int32)
    grid = first_rows + np.minimum(columns, counts - 1)
    cells = np.flatnonzero(columns < counts).astype(np.int32)
    rows = grid.ravel()[cells]
    wanted = np.isin(rows, batch.logit_rows)
    inputs = {
        "tokens": batch.tokens[grid],
        "positions": starts + columns,  # padding comes after a request's tokens, so none of them sees it
        "logit_rows": cells[wanted] if wanted.any() else cells[:1],
    }
    for window in windows_of(spec):
        first = np.maximum(starts - window + 1, 0) // BLOCK_SIZE if window else np.zeros_like(starts)
        end = -(-starts // BLOCK_SIZE)
        pages = first + np.arange(max(1, (end - first).max()), dtype=np.int32)
        blocks = batch.block_tables[requests, np.where(pages < end, pages, first)]
        inputs |= zip(table_names(window), (blocks, np.where(pages < end, pages * BLOCK_SIZE, NOWHERE)), strict=True)
    inputs = {name: np.ascontiguousarray(values, np.int32) for name, values in inputs.items()}
    order = np.searchsorted(batch.logit_rows, rows[wanted]).astype(np.int32)
    return Pass(size, inputs, cells, batch.cache_slots[rows], order)
