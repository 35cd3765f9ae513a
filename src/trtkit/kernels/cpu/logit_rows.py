"""Narrows a step to the rows whose logits are wanted. Past the last write to a cache, nothing depends on the others."""

from __future__ import annotations

from trtkit.kernels.cpu.jit.language import LANES, Floats, Ints, kernel, load, store
from trtkit.kernels.cpu.records import BatchBuffers


@kernel
def narrow_batch(_: int, thread: int, narrow: BatchBuffers, whole: BatchBuffers) -> None:
    """Fills in the tokens of a batch whose `token_count` is the whole one's `logit_count`. A request may keep none."""
    kept = 0
    narrow.query_starts[0] = 0
    for request in range(whole.request_count[0]):
        while kept < whole.logit_count[0] and whole.logit_rows[kept] < whole.query_starts[request + 1]:
            row = whole.logit_rows[kept]
            narrow.tokens[kept], narrow.positions[kept] = whole.tokens[row], whole.positions[row]
            narrow.logit_rows[kept] = kept
            kept += 1
        narrow.query_starts[request + 1] = kept


@kernel
def gather_rows(row: int, thread: int, target: Floats, source: Floats, picks: Ints, width: int) -> None:
    target, source = target + row * width, source + picks[row] * width
    for at in range(0, width, LANES):
        store(target + at, load(source + at, width - at), width - at)
