"""Makes one of transformers' caches from rows of others, padded on the left as `generate` pads a batch.

Caches are walked as plain objects, since their classes differ from model to model. What their attributes mean is an
allow-list: any other tensor can be neither padded nor cut.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from transformers import PretrainedConfig

_BY_TOKEN = frozenset({"keys", "values", "key_cache", "value_cache"})  # [rows, heads, tokens, channels]
_STATES = frozenset({"conv_states", "recurrent_states", "ssm_states", "conv_cache", "state"})  # [rows, ...]
_LENGTHS = frozenset({"cumulative_length", "_seen_tokens"})


class CacheRow(NamedTuple):
    cache: Any
    place: int  # along the batch axis
    length: int  # of the tokens that are wanted
    dropped: int = 0  # tokens after those, which are not


def gather(rows: Sequence[CacheRow]) -> Any:
    """A new cache that shares no tensor with the old ones."""
    return _gathered([row.cache for row in rows], "", rows)


def holds_only_tokens(cache: Any) -> bool:
    """Whether it has nothing but keys and values, and so no state that sums up earlier tokens."""
    return all(name in _BY_TOKEN for name, _ in _tensors(cache))


def holds_only_states(cache: Any) -> bool:
    return all(name in _STATES for name, _ in _tensors(cache))


def can_pad(cache: Any) -> bool:
    return all(name in _BY_TOKEN or name in _STATES for name, _ in _tensors(cache))


def shortest_window(cache: Any) -> int | None:
    windows = (value for name, value in _leaves(cache, "") if name == "sliding_window" and isinstance(value, int))
    return min(windows, default=None)


def cache_bytes(cache: Any) -> int:
    return sum({id(tensor): tensor.nbytes for _, tensor in _tensors(cache)}.values())


def _gathered(values: Sequence[Any], name: str, rows: Sequence[CacheRow]) -> Any:
    first = values[0]
    if isinstance(first, torch.Tensor):
        return _gathered_tensor(values, name, rows) if first.ndim and first.numel() else first.clone()
    if name in _LENGTHS and isinstance(first, int):
        return max(row.length for row in rows) if first else 0  # a layer that borrows its keys counts nothing
    if isinstance(first, list | tuple):
        return type(first)(_gathered(items, name, rows) for items in zip(*values, strict=True))
    if isinstance(first, dict):
        return {key: _gathered([value[key] for value in values], name, rows) for key in first}
    if not _is_holder(first):
        return first
    holder = copy.copy(first)
    vars(holder).update({key: _gathered([vars(value)[key] for value in values], key, rows) for key in vars(first)})
    return holder


def _gathered_tensor(tensors: Sequence[torch.Tensor], name: str, rows: Sequence[CacheRow]) -> torch.Tensor:
    if name not in _BY_TOKEN:
        return torch.stack([tensor[row.place] for tensor, row in zip(tensors, rows, strict=True)])
    # A sliding window holds fewer tokens than the row has, and a padded row more.
    ends = [tensor.shape[-2] - row.dropped for tensor, row in zip(tensors, rows, strict=True)]
    counts = [min(end, row.length) for end, row in zip(ends, rows, strict=True)]
    first, width = tensors[0], max(counts)
    result = first.new_zeros((len(rows), *first.shape[1:-2], width, first.shape[-1]))
    for target, tensor, row, end, count in zip(result, tensors, rows, ends, counts, strict=True):
        target[..., width - count :, :] = tensor[row.place, ..., end - count : end, :]
    return result


def _tensors(cache: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in _leaves(cache, ""):
        if isinstance(value, torch.Tensor) and value.ndim and value.numel():
            yield name, value


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each with the name of the attribute that holds it."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item, name)
    elif _is_holder(value):
        for key, item in vars(value).items():
            yield from _leaves(item, key)
    else:
        yield name, value


def _is_holder(value: Any) -> bool:
    is_constant = isinstance(value, type | Enum | PretrainedConfig) or callable(value)
    return hasattr(value, "__dict__") and not is_constant and not isinstance(value, torch.Tensor)
