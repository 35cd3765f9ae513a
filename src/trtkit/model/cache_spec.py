"""What a layer keeps for a request. Paging, speculation and every estimate of memory ask here."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

SCALE_BYTES = 4
STATE_ELEMENT_BYTES = 4  # float32: a state sums over every token, so narrower rounding errors would pile up


@dataclass(frozen=True)
class CacheSpec:
    """The keys and values that a layer keeps for each token."""

    heads: int
    key_size: int
    value_size: int
    window: int = 0  # the latest positions that are kept; 0 for all
    values_in_keys: bool = False  # as in MLA, where a value is the first `value_size` channels of its key

    @property
    def is_empty(self) -> bool:
        return not self.heads

    @property
    def elements_per_token(self) -> int:
        return self.heads * (self.key_size + (0 if self.values_in_keys else self.value_size))

    def bytes_per_token(self, element_bytes: int, *, token_scales: bool = False) -> int:
        """With `token_scales`, each head has a float32 scale for its key and one for its value."""
        return self.elements_per_token * element_bytes + (2 * self.heads * SCALE_BYTES if token_scales else 0)

    def tokens_kept(self, length: int) -> int:
        return min(length, self.window or length)

    def on_rank(self, tp: int) -> CacheSpec:
        """One GPU's part. With more ranks than heads, each rank still holds a whole head."""
        return replace(self, heads=-(-self.heads // tp))


# Of a layer that is recurrent, has no mixer, or reads another layer's keys and values. It is in no cache group.
NO_CACHE = CacheSpec(0, 0, 0)


@dataclass(frozen=True)
class StateSpec:
    """What a recurrent layer keeps for a request, whatever its length.

    Each head has a matrix of `key_size` by `value_size`. The causal convolution over queries, keys and values keeps its
    latest inputs. In Mamba-2's terms, C is the query, B the key, x the value, and a key head is a group.
    """

    heads: int
    key_heads: int  # each serves `heads // key_heads` neighbouring heads
    key_size: int
    value_size: int
    conv_size: int  # the positions that the convolution reads, the token's own included

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def conv_elements(self) -> int:
        return (self.conv_size - 1) * self.conv_channels

    @property
    def matrix_elements(self) -> int:
        return self.heads * self.key_size * self.value_size

    @property
    def bytes_per_request(self) -> int:
        return (self.conv_elements + self.matrix_elements) * STATE_ELEMENT_BYTES

    def on_rank(self, tp: int) -> StateSpec:
        """One GPU's part. With more ranks than key heads, each rank still holds a whole one."""
        return replace(self, heads=-(-self.heads // tp), key_heads=-(-self.key_heads // tp))


def state_bytes(states: Iterable[StateSpec | None], tp: int = 1) -> int:
    """For one request, on one rank. None stands for a layer that is not recurrent."""
    return sum(state.on_rank(tp).bytes_per_request for state in states if state)


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a pool of KV blocks, and a block table for each request."""

    layers: tuple[int, ...]
    window: int  # the longest of their windows; 0 if one of them sees everything


def one_group(caches: Iterable[CacheSpec]) -> CacheGroup:
    windows = {layer: cache.window for layer, cache in enumerate(caches) if not cache.is_empty}
    return CacheGroup(tuple(windows), max(windows.values(), default=0) if all(windows.values()) else 0)


def groups_by_window(caches: Iterable[CacheSpec], max_seq_len: int) -> list[CacheGroup]:
    """A group for each window, from the layers that keep most to those that keep least.

    A model without attention has one group of no layers, whose blocks take no memory.
    """
    layers: dict[int, list[int]] = {}
    for layer, cache in enumerate(caches):
        if not cache.is_empty:
            layers.setdefault(cache.tokens_kept(max_seq_len), []).append(layer)
    groups = [CacheGroup(tuple(own), kept if kept < max_seq_len else 0) for kept, own in sorted(layers.items())]
    return groups[::-1] or [CacheGroup((), 0)]
