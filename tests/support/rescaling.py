"""Rescalings that leave a model the same: a channel is multiplied where it is made, and divided where it is read."""

import numpy as np

from trtkit.model.weights import inventory

KINDS = ("norm", "head", "up", "value", "key")


def rescalings(spec, kind, factors_for, layers=None):
    """Yields (weight, factors of its rows, factors of its columns). `factors_for(n)` gives those of n channels."""
    names = inventory(spec)

    def made_by(name, factors):
        return [(part, factors, 1) for part in (name, f"{name}.bias") if part in names]

    def read_by(matrices, factors):
        return [(name, 1, 1 / factors) for name in matrices if name in names]

    def for_query_heads(factors):
        return np.repeat(factors.reshape(-1, size), own.heads // own.kv_heads, axis=0).ravel()

    if kind == "head":
        factors = factors_for(spec.hidden_size)
        yield from made_by("final_norm", factors) + read_by(["head"], factors)
        return
    for layer in range(spec.layers) if layers is None else layers:
        own, prefix = spec.attention(layer), f"layers.{layer}"
        size, same = own.head_size, np.ones(own.kv_heads * own.head_size)
        if kind == "norm":
            factors, ffn = factors_for(spec.hidden_size), [f"{prefix}.ffn.gate", f"{prefix}.ffn.up"]
            yield from made_by(f"{prefix}.attention_norm", factors) + made_by(f"{prefix}.ffn_norm", factors)
            yield from read_by([f"{prefix}.qkv", *ffn], factors)
        elif kind == "up":
            factors = factors_for(spec.ffn(layer).width)
            yield from made_by(f"{prefix}.ffn.up", factors) + read_by([f"{prefix}.ffn.down"], factors)
        elif kind == "value":
            factors = factors_for(len(same))
            yield from made_by(f"{prefix}.qkv", np.concatenate([for_query_heads(same), same, factors]))
            yield from read_by([f"{prefix}.out"], for_query_heads(factors))
        elif own.qk_norm:
            factors = _in_pairs(factors_for(size)[None], own.rope)[0]
            yield from made_by(f"{prefix}.key_norm", factors) + made_by(f"{prefix}.query_norm", 1 / factors)
        else:
            factors = _in_pairs(factors_for(len(same)).reshape(-1, size), own.rope).ravel()
            yield from made_by(f"{prefix}.qkv", np.concatenate([1 / for_query_heads(factors), factors, same]))


def rescaled(values, changes):
    """A copy of a mapping from names to float32 arrays."""
    values = dict(values)
    for name, of_rows, of_columns in changes:
        of_rows = np.reshape(of_rows, (-1, 1)) if values[name].ndim > 1 else of_rows
        values[name] = values[name] * np.float32(of_rows) * np.float32(of_columns)
    return values


def _in_pairs(factors, rope):
    """Channels that RoPE turns together need one factor: the further from 1."""
    if rope:
        pairs = np.arange(rope.dims // 2)
        first, second = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + len(pairs))
        further = np.abs(np.log(factors[:, first])) > np.abs(np.log(factors[:, second]))
        factors[:, first] = factors[:, second] = np.where(further, factors[:, first], factors[:, second])
    return factors
