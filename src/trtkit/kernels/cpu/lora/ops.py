"""Records a launch before each GEMM that some adapter updates, and groups each step's rows by their adapters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from trtkit.errors import TrtkitError
from trtkit.kernels.batch import Batch
from trtkit.kernels.cpu.gemm.layout import Addend
from trtkit.kernels.cpu.jit.language import LANES
from trtkit.kernels.cpu.jit.program import KernelCall
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.cpu.lora.kernel import TILE_ROWS, Tiles, shrink_and_expand
from trtkit.kernels.cpu.lora.packing import pack_segments
from trtkit.kernels.cpu.memory import reserve, rounded_up
from trtkit.kernels.cpu.recorder import Recorder, RowBuffer
from trtkit.model.lora import Lora


class _Tiling:
    """A step's rows, grouped by adapter. A tile can hold rows of several requests."""

    def __init__(self, recorder: Recorder, adapters: int) -> None:
        tokens = recorder.limits.max_num_tokens
        self.tiles = Tiles(reserve(tokens + TILE_ROWS * adapters, np.int32), reserve(tokens, np.int32))
        self.count = recorder.program.counter()

    def fill(self, lora_ids: list[int]) -> None:
        by_adapter: defaultdict[int, list[int]] = defaultdict(list)
        for row, lora_id in enumerate(lora_ids):
            if lora_id:
                by_adapter[lora_id].append(row)
        tiled: list[int] = []
        for _, rows in sorted(by_adapter.items()):
            tiled += rows + rows[-1:] * (-len(rows) % TILE_ROWS)
        self.tiles.rows[: len(tiled)], self.tiles.lora_ids[: len(lora_ids)] = tiled, lora_ids
        self.count[0] = len(tiled) // TILE_ROWS


class LoraOps:
    """An adapter's id is its place in `loras`, from 1. In a step without adapters, the launches have no tasks."""

    def __init__(self, recorder: Recorder, loras: Sequence[Lora]) -> None:
        self._recorder, self._loras = recorder, loras
        self._unapplied = {name: lora for lora in loras for name in lora.updates}
        self._adapted = set(self._unapplied)
        self._of_tokens, self._of_logit_rows = _Tiling(recorder, len(loras)), _Tiling(recorder, len(loras))

        # Each GEMM has taken its addend before the next is computed, so one buffer does for all.
        widest = max(recorder.inventory[name].shape[0] for name in self._adapted)
        self._addends = reserve(2 * recorder.limits.max_num_tokens * widest, huge_pages=True)
        ranks = (update.rank for lora in loras for updates in lora.updates.values() for update in updates)
        self._max_rank = rounded_up(max(ranks), LANES)
        self._scratch = reserve(recorder.threads * TILE_ROWS * self._max_rank)

    def addend(self, rows: RowBuffer, name: str, up: str | None) -> Addend | None:
        """See `Addends`."""
        if self._adapted.isdisjoint((name, up)):
            return None
        recorder = self._recorder
        is_narrowed = recorder.batch.token_count is recorder.batch.logit_count
        tiling = self._of_logit_rows if is_narrowed else self._of_tokens
        outputs, inputs = recorder.inventory[name].shape
        up_start = recorder.limits.max_num_tokens * outputs if up else 0
        starts = {name: 0, up: up_start} if up else {name: 0}
        segments = pack_segments(self._loras, starts, outputs, inputs)
        call = KernelCall(
            shrink_and_expand,
            target=self._addends,
            outputs=outputs,
            source=rows.values,
            stride=rows.width,
            inputs=inputs,
            tiles=tiling.tiles,
            segments=segments,
            scratch=self._scratch,
            max_rank=self._max_rank,
            two_chains=host().lanes == LANES,
        )
        recorder.program.add(call, tiling.count, segments.per_lora)
        for applied in starts:
            self._unapplied.pop(applied, None)
        return Addend(self._addends, self._addends[up_start:], tiling.tiles.lora_ids)

    def check_all_applied(self) -> None:
        """Once the forward pass is recorded. A matrix that some other kernel multiplies would have been passed over."""
        for name, lora in self._unapplied.items():
            raise TrtkitError(
                f"The adapter {lora.name} changes {name}, which trtkit cannot adapt at run time. "
                "Merge it with `trtkit quantize --lora`."
            )

    def assign(self, batch: Batch) -> None:
        """Makes the step's tiles."""
        lora_ids: list[int] = []
        spans = pairwise(batch.query_starts.tolist())
        for lora_id, (start, end) in zip(batch.lora_ids or [0] * len(batch.lengths), spans, strict=True):
            if not 0 <= lora_id <= len(self._loras):
                raise ValueError(f"An adapter's id is outside 0 to {len(self._loras)}.")
            lora_ids += [lora_id] * (end - start)
        self._of_tokens.fill(lora_ids)
        self._of_logit_rows.fill([lora_ids[row] for row in batch.logit_rows.tolist()])
