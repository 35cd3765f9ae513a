"""Records the kernels of recurrent layers."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.cpu.jit.language import LANES, Floats
from trtkit.kernels.cpu.jit.program import KernelCall
from trtkit.kernels.cpu.memory import reserve, rounded_up
from trtkit.kernels.cpu.recorder import Recorder, RowBuffer
from trtkit.kernels.cpu.recurrent.convolution import FIRST_VALUES, Convolution, TimeSteps, convolve
from trtkit.kernels.cpu.recurrent.gated_norm import GatedNorm, gated_norm
from trtkit.kernels.cpu.recurrent.history import keep_inputs
from trtkit.kernels.cpu.recurrent.layout import Projections, ScanInputs, Scratch, Shape
from trtkit.kernels.cpu.recurrent.scan import scan
from trtkit.kernels.cpu.recurrent.state_memory import StateSlots, reserve_states
from trtkit.kernels.cpu.recurrent.step_plan import StepPlanner
from trtkit.model.cache_spec import StateSpec
from trtkit.model.layers import GatedDeltaNet, Mamba2

_TASK_CHANNELS = 2048  # of values, in a task of the convolution: its sums stay in the L1 cache


class RecurrentOps:
    def __init__(self, recorder: Recorder, slots: StateSlots) -> None:
        self._recorder = recorder
        self.planner = StepPlanner(recorder, slots)
        self._states = reserve_states(recorder.spec, slots)
        kinds = {state for state in recorder.spec.states if state}
        self._scan_inputs = {state: self._reserve_scan_inputs(state) for state in kinds}
        strip = max(rounded_up(state.key_size, LANES) * LANES for state in kinds)
        sums = max(max(state.key_heads * state.key_size, state.value_size, _TASK_CHANNELS) for state in kinds)
        stride = 2 * max(strip, rounded_up(sums, LANES))  # the scan prefetches the strip after its own
        self._scratch, self._zeros = Scratch(reserve(recorder.threads * stride), stride), reserve(strip)

    def delta_net(self, qkvz: RowBuffer, ba: RowBuffer, layer: int) -> RowBuffer:
        net, name = self._recorder.spec.layer_specs[layer].mixer, f"layers.{layer}.delta"
        assert isinstance(net, GatedDeltaNet)
        key_width = net.key_heads * net.key_size
        weight = np.tile(self._weight(f"{name}.norm"), net.value_heads)
        return self._record(
            layer,
            _shape(net.state, is_delta=True),
            Projections(qkvz.values, qkvz.values[net.conv_width :], qkvz.width, ba.values, ba.width, ba.width),
            self._convolution(name, net.state, first_query=0, first_key=key_width, first_value=2 * key_width),
            self._time_steps(name),
            GatedNorm(weight, net.value_width, net.value_size, False, float(self._recorder.spec.norm_eps)),
        )

    def mamba(self, projected: RowBuffer, layer: int) -> RowBuffer:
        mamba, name = self._recorder.spec.layer_specs[layer].mixer, f"layers.{layer}.mamba"
        assert isinstance(mamba, Mamba2)
        rows, stride, width = projected.values, projected.width, mamba.value_width
        first_query, weight = width + mamba.groups * mamba.state_size, self._weight(f"{name}.norm")
        return self._record(
            layer,
            _shape(mamba.state, is_delta=False),
            Projections(rows[width:], rows, stride, rows[width + mamba.conv_width :], mamba.heads, stride),
            self._convolution(name, mamba.state, first_query=first_query, first_key=width, first_value=0),
            self._time_steps(name, mamba.min_step, mamba.max_step or math.inf),
            GatedNorm(weight, width, width // mamba.norm_groups, True, float(self._recorder.spec.norm_eps)),
            skips=self._weight(f"{name}.d"),
        )

    def _record(
        self,
        layer: int,
        shape: Shape,
        inputs: Projections,
        conv: Convolution,
        steps: TimeSteps,
        norm: GatedNorm,
        skips: Floats = None,
    ) -> RowBuffer:
        recorder, plan, states, scratch = self._recorder, self.planner.plan, self._states[layer], self._scratch
        state = recorder.spec.states[layer]
        assert state
        scanned, result = self._scan_inputs[state], recorder.rows(norm.width)
        add, rows, requests = recorder.program.add, plan.row_count, recorder.batch.request_count
        add(KernelCall(convolve, scanned, plan, shape, inputs, states, conv, steps, scratch), rows, conv.tasks_per_row)
        add(KernelCall(keep_inputs, plan, shape, inputs, states), requests)
        strips = shape.heads * shape.strips
        add(KernelCall(scan, scanned, plan, shape, states, skips, self._zeros, scratch), requests, strips)
        add(KernelCall(gated_norm, result.values, scanned, plan, inputs, norm), rows)
        return result

    def _convolution(
        self, name: str, state: StateSpec, first_query: int, first_key: int, first_value: int
    ) -> Convolution:
        weights = reserve(state.conv_size * state.conv_channels)  # aligned
        weights[:] = self._weight(f"{name}.conv").reshape(state.conv_channels, state.conv_size).T.ravel()
        heads = max(1, _TASK_CHANNELS // state.value_size)
        bias, tasks = self._recorder.vector(f"{name}.conv.bias"), FIRST_VALUES + -(-state.heads // heads)
        return Convolution(weights, bias, first_query, first_key, first_value, heads, tasks)

    def _time_steps(self, name: str, least: float = 0.0, most: float = math.inf) -> TimeSteps:
        decay_rates = -np.exp(self._weight(f"{name}.a_log"))
        return TimeSteps(self._weight(f"{name}.dt_bias"), decay_rates, float(least), float(most))

    def _weight(self, name: str) -> NDArray[np.float32]:
        values = self._recorder.vector(name)
        assert values is not None
        return values

    def _reserve_scan_inputs(self, state: StateSpec) -> ScanInputs:
        rows = self.planner.max_rows
        # One vector more, so that the rows of a strip do not all fall in the same set of a cache.
        value_stride = rounded_up(state.heads * state.value_size, LANES) + LANES
        return ScanInputs(
            # The scan reads the key after its last.
            queries_and_keys=reserve((state.key_heads * rows + 1) * 2 * rounded_up(state.key_size, LANES)),
            values=reserve(rows * value_stride),
            value_stride=value_stride,
            decays=reserve(rows * state.heads),
            gains=reserve(rows * state.heads),
        )


def _shape(state: StateSpec, is_delta: bool) -> Shape:
    return Shape(
        heads=state.heads,
        key_heads=state.key_heads,
        key_size=state.key_size,
        value_size=state.value_size,
        conv_size=state.conv_size,
        channels=state.conv_channels,
        padded_key_size=rounded_up(state.key_size, LANES),
        strips=-(-state.value_size // LANES),
        is_delta=is_delta,
    )
