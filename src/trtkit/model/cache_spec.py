"""What a layer keeps for a request. Paging, speculation and every estimate of memory ask here."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

SCALE_BYTES = 4


@dataclass(frozen=True)
class CacheSpec:
    heads: int
    key_size: int
    value_size: int
    window: int = 0  # the latest positions that are kept; 0 for all
    values_in_keys: bool = False  # as in MLA, where a value is the first `value_size` channels of its key
    # Whether the latest tokens can be dropped just by forgetting them, as a rejected draft token needs.
    can_rewind: bool = True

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


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a pool of KV blocks, and a block table for each request."""

    layers: tuple[int, ...]
    window: int  # the longest of their windows; 0 if one of them sees everything


def one_group(caches: Iterable[CacheSpec]) -> CacheGroup:
    windows = [cache.window for cache in caches]
    return CacheGroup(tuple(range(len(windows))), max(windows, default=0) if all(windows) else 0)


def groups_by_window(caches: Iterable[CacheSpec], max_seq_len: int) -> list[CacheGroup]:
    """A group for each window, from the layers that keep most to those that keep least."""
    layers: dict[int, list[int]] = {}
    for layer, cache in enumerate(caches):
        layers.setdefault(cache.tokens_kept(max_seq_len), []).append(layer)
    return [CacheGroup(tuple(layers[kept]), kept if kept < max_seq_len else 0) for kept in sorted(layers, reverse=True)]
