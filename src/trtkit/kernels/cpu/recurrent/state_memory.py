"""Where the states of recurrent layers lie, and what they take."""

from __future__ import annotations

from typing import NamedTuple

from trtkit.kernels.batch import MAX_TENTATIVE_TOKENS
from trtkit.kernels.cpu.jit.language import LANES
from trtkit.kernels.cpu.memory import reserve, rounded_up
from trtkit.kernels.cpu.recurrent.layout import LayerStates
from trtkit.model.cache_spec import STATE_ELEMENT_BYTES, StateSpec
from trtkit.model.spec import ModelSpec


class StateSlots(NamedTuple):
    running: int  # these come first, and keep tentative tokens too
    saved: int = 0


def slot_bytes(spec: ModelSpec) -> int:
    return sum(_matrix_size(own) + _window_size(own) for own in spec.states if own) * STATE_ELEMENT_BYTES


def tentative_bytes(spec: ModelSpec) -> int:
    """What a running request's slot takes besides, once it speculates."""
    return sum(_tentative_size(own) for own in spec.states if own) * STATE_ELEMENT_BYTES


def reserve_states(spec: ModelSpec, slots: StateSlots) -> dict[int, LayerStates]:
    """By layer. A slot has all its layers side by side, so that huge pages touch no memory of the unused slots."""
    stride, tentative_stride = slot_bytes(spec) // STATE_ELEMENT_BYTES, tentative_bytes(spec) // STATE_ELEMENT_BYTES
    memory = reserve((slots.running + slots.saved) * stride, huge_pages=True)
    tentative = reserve(slots.running * tentative_stride)
    layers = {}
    for layer, own in enumerate(spec.states):
        if own:
            windows = memory[_matrix_size(own) :]
            layers[layer] = LayerStates(memory, windows, stride, tentative, tentative_stride)
            memory, tentative = windows[_window_size(own) :], tentative[_tentative_size(own) :]
    return layers


def _matrix_size(state: StateSpec) -> int:
    return state.heads * rounded_up(state.key_size, LANES) * rounded_up(state.value_size, LANES)


def _window_size(state: StateSpec) -> int:
    return rounded_up(state.conv_elements, LANES)


def _tentative_size(state: StateSpec) -> int:
    """A head has at most two rates."""
    return MAX_TENTATIVE_TOKENS * (state.conv_channels + 2 * state.heads)
