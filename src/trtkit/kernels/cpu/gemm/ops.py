"""Records GEMMs: one launch packs the input rows, and the next multiplies them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from trtkit.kernels.cpu.elementwise import ACTIVATIONS, NO_ACTIVATION
from trtkit.kernels.cpu.gemm import input_transform, kernel, packing, weight_scan
from trtkit.kernels.cpu.gemm.formats import GemmMode, kernels_for
from trtkit.kernels.cpu.gemm.layout import (
    ADDRESS_WORDS,
    BUNDLE_PANELS,
    BUNDLE_SPLITS,
    GROUP_ROWS,
    K_TILE,
    NO_INTS,
    ROW_STRIDE,
    Addend,
    Bundles,
    Epilogue,
    GemmScratch,
    PackedInputs,
    PanelMatrix,
    RowGroups,
)
from trtkit.kernels.cpu.jit.language import Ints, Longs
from trtkit.kernels.cpu.jit.program import KernelCall
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.cpu.memory import reserve
from trtkit.kernels.cpu.recorder import Recorder, RowBuffer
from trtkit.kernels.panels import PANEL
from trtkit.model.layers import Activation

TASKS_PER_THREAD = 2  # fewer than this leave a thread that is ahead nothing to take over

# Records the launches that compute a GEMM's addend, from its input rows and the names of its matrix and of `up`.
Addends = Callable[[RowBuffer, str, str | None], Addend | None]


class GemmOps:
    """`modes` are by the name of each GEMM's first matrix."""

    def __init__(self, recorder: Recorder, modes: Mapping[str, GemmMode], addends: Addends | None = None) -> None:
        self._recorder, self._modes, self._addends = recorder, modes, addends
        self._scratch = GemmScratch(
            sums=reserve(recorder.threads * BUNDLE_PANELS * GROUP_ROWS * PANEL),
            zeros=reserve(GROUP_ROWS * PANEL),
            addresses=reserve(recorder.threads * ADDRESS_WORDS, np.int64),
        )
        self._last_bundles: Bundles | None = None

    def reserve_groups(self, rows_per_token: int = 1) -> RowGroups:
        program, most_rows = self._recorder.program, self._recorder.limits.max_num_tokens * rows_per_token
        order, places, owners, starts, matrices = (reserve(most_rows + 1, np.int32) for _ in range(5))
        row_count, splits, split_count = (program.counter() for _ in range(3))
        return RowGroups(order, places, owners, starts, matrices, row_count, splits, split_count, rows_per_token)

    def group_rows(self, groups: RowGroups, tokens: Longs, matrices: int = 1, choices: Ints = NO_INTS) -> RowGroups:
        """Records the launch that fills `groups`, for a stack of so many `matrices`."""
        places = np.zeros(matrices, np.int32)
        call = KernelCall(
            packing.group_rows,
            groups=groups,
            choices=choices,
            matrices=matrices,
            places=places,
            tokens=tokens,
            splits=BUNDLE_SPLITS if host().gains_from_streams else 1,
        )
        self._recorder.once(call)
        return groups

    def multiply(
        self,
        rows: RowBuffer,
        name: str,
        groups: RowGroups,
        *,
        result: RowBuffer | None = None,
        picks: Ints = NO_INTS,
        copies: int = 1,
        factor: float = 1,
        activation: Activation | None = None,
        up: str | None = None,
        softcap: float = 0,
    ) -> RowBuffer:
        """`packing.pack_input` explains `picks` and `copies`, and `layout` the epilogue."""
        addend = (self._addends(rows, name, up) if self._addends else None) or Addend()
        recorder, mode = self._recorder, self._modes[name]
        outputs, inputs = recorder.inventory[name].shape[-2:]
        if transform := input_transform.transform_for(recorder.weights[name], inputs):
            transformed = recorder.rows(transform.padded_width, groups.rows_per_token)
            call = KernelCall(
                input_transform.transform_input,
                target=transformed.values,
                transform=transform,
                groups=groups,
                source=rows.values,
                stride=rows.width,
                picks=picks,
                copies=copies,
            )
            recorder.program.add(call, groups.row_count)
            rows, inputs, picks, copies = transformed, transform.padded_width, NO_INTS, 1

        packed_rows = recorder.rows(-(-inputs // K_TILE) * ROW_STRIDE, groups.rows_per_token)
        packed = PackedInputs(packed_rows.values.view(mode.input_dtype), inputs)
        call = KernelCall(
            packing.pack_input,
            packed=packed,
            quant=mode.input_quant,
            byte_quantizer=mode.byte_quantizer or 0,
            groups=groups,
            source=rows.values,
            stride=rows.width,
            picks=picks,
            copies=copies,
        )
        recorder.program.add(call, recorder.batch.token_count if copies > 1 else groups.row_count)

        result = result or recorder.rows(outputs, groups.rows_per_token)
        matrices = [self._panel_matrix(each, mode, factor) for each in (name, up) if each]
        bundles = self._bundles(
            matrices,
            -(-outputs // PANEL),
            is_stack=len(recorder.inventory[name].shape) > 2,
            rows_per_token=groups.rows_per_token,
        )
        is_clamped = activation == "clamped_swiglu"
        swiglu = (float(recorder.spec.swiglu_limit), float(recorder.spec.swiglu_alpha)) if is_clamped else (0.0, 0.0)
        call = KernelCall(
            kernel.gemm,
            target=result.values,
            stride=result.width,
            outputs=outputs,
            groups=groups,
            packed=packed,
            matrix=matrices[0],
            up=matrices[-1],
            addend=addend,
            epilogue=Epilogue(
                ACTIVATIONS[activation] if activation else NO_ACTIVATION, bool(up), *swiglu, float(softcap)
            ),
            bundles=bundles,
            scratch=self._scratch,
        )
        recorder.program.add(call, groups.split_count, bundles.regions * bundles.stride)
        return result

    def _bundles(self, matrices: list[PanelMatrix], panels: int, is_stack: bool, rows_per_token: int) -> Bundles:
        """A region for each thread, so that each of a bundle's streams goes on in that thread's next task.

        A stack has a group for each of a token's rows, and those spread over the threads already.
        """
        regions = min(-(-self._recorder.threads // rows_per_token), panels)
        size = -(-panels // regions)
        in_turn, stride = host().gains_from_streams, size
        if in_turn:
            stride = max(-(-size * len(matrices) // BUNDLE_PANELS), min(size, TASKS_PER_THREAD))
        bundles = Bundles(regions, stride, in_turn, np.zeros((regions, ADDRESS_WORDS), np.int64))
        # Which matrices of a stack a step reads is not known in advance.
        if self._last_bundles and not is_stack:
            places = [(each.values.ctypes.data, each.values.strides[0]) for each in matrices]
            for region, following in enumerate(self._last_bundles.following[:regions]):
                first = range(panels * region // regions, panels * (region + 1) // regions, stride)
                starts = [start + panel * step for panel in first for start, step in places]
                following[: 1 + len(starts)] = len(starts), *starts
        self._last_bundles = None if is_stack else bundles
        return bundles

    def _panel_matrix(self, name: str, mode: GemmMode, factor: float) -> PanelMatrix:
        recorder = self._recorder
        weight, (*stack, outputs, inputs) = recorder.weights[name], recorder.inventory[name].shape
        # In float32, gate and up may differ in format.
        microkernel = mode.microkernel if mode.microkernel.takes_codes else kernels_for(weight.format).in_float32
        scales, rounders = weight.scales, None
        if microkernel.needs_rounders:
            panels = math.prod(weight.values.shape[:-3])
            rounders, scales = np.empty(panels * PANEL, np.float32), np.empty((*stack, outputs), np.float32)
            call = KernelCall(
                weight_scan.find_scales,
                rounders=rounders,
                scales=scales,
                weights=weight.values,
                outputs=outputs,
                pairs=-(-inputs // 2),
            )
            recorder.program.add(call, recorder.program.at_start, panels)
        return PanelMatrix(
            values=weight.values.view(np.uint8),
            scales=scales,
            factor=float(factor * microkernel.unit),
            bias=recorder.vector(f"{name}.bias"),
            pair_bytes=microkernel.pair_bytes,
            microkernel=microkernel,
            rounders=rounders,
        )
