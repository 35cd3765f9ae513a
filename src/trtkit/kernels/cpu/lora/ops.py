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


class LoraOps:
    """An adapter's id is its place in `loras`, from 1. In a step without adapters, the launches have no tasks."""

    def __init__(self, recorder: Recorder, loras: Sequence[Lora]) -> None:
        self._recorder, self._loras = recorder, loras
        self._unapplied = {name: lora for lora in loras for name in lora.updates}
        self._adapted = set(self._unapplied)
        tokens = recorder.limits.max_num_tokens
        self._tiles = Tiles(reserve(tokens + TILE_ROWS * len(loras), np.int32), reserve(tokens, np.int32))
        self._tile_count = recorder.program.counter()

        # Each GEMM has taken its addend before the next is computed, so one buffer does for all.
        self._addends = reserve(2 * tokens * max(recorder.inventory[name].shape[0] for name in self._adapted))
        ranks = (update.rank for lora in loras for updates in lora.updates.values() for update in updates)
        self._max_rank = rounded_up(max(ranks), LANES)
        self._scratch = reserve(recorder.threads * TILE_ROWS * self._max_rank)

    def addend(self, rows: RowBuffer, name: str, up: str | None) -> Addend | None:
        """See `Addends`."""
        if self._adapted.isdisjoint((name, up)):
            return None
        recorder = self._recorder
        outputs, inputs = recorder.inventory[name].shape
        up_start = recorder.limits.max_num_tokens * outputs
        starts = {name: 0, up: up_start} if up else {name: 0}
        segments = pack_segments(self._loras, starts, outputs, inputs)
        call = KernelCall(
            shrink_and_expand,
            target=self._addends,
            outputs=outputs,
            source=rows.values,
            stride=rows.width,
            inputs=inputs,
            tiles=self._tiles,
            segments=segments,
            scratch=self._scratch,
            max_rank=self._max_rank,
            two_chains=host().lanes == LANES,
        )
        recorder.program.add(call, self._tile_count, segments.per_lora)
        for applied in starts:
            self._unapplied.pop(applied, None)
        return Addend(self._addends, self._addends[up_start:], self._tiles.lora_ids)

    def check_all_applied(self) -> None:
        """Once the forward pass is recorded. A matrix that some other kernel multiplies would have been passed over."""
        for name, lora in self._unapplied.items():
            raise TrtkitError(
                f"The adapter {lora.name} changes {name}, which trtkit cannot adapt at run time. "
                "Merge it with `trtkit quantize --lora`."
            )

    def assign(self, batch: Batch) -> None:
        """Makes the step's tiles. A tile can hold rows of several requests."""
        lora_ids: list[int] = []
        by_adapter: defaultdict[int, list[int]] = defaultdict(list)
        spans = pairwise(batch.query_starts.tolist())
        for lora_id, (start, end) in zip(batch.lora_ids or [0] * len(batch.lengths), spans, strict=True):
            if not 0 <= lora_id <= len(self._loras):
                raise ValueError(f"An adapter's id is outside 0 to {len(self._loras)}.")
            lora_ids += [lora_id] * (end - start)
            if lora_id:
                by_adapter[lora_id] += range(start, end)
        tiled: list[int] = []
        for lora_id in sorted(by_adapter):
            rows = by_adapter[lora_id]
            tiled += rows + rows[-1:] * (-len(rows) % TILE_ROWS)
        self._tiles.rows[: len(tiled)], self._tiles.lora_ids[: len(lora_ids)] = tiled, lora_ids
        self._tile_count[0] = len(tiled) // TILE_ROWS
