"""Rules that say where a weight's rows lie in a Hugging Face model's tensors.

Module names leave out the `model.` or `transformer.` in front, the layer's prefix and the `.weight` behind.
A bias is found by the rule of its weight.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

from trtkit.model.spec import ModelSpec


@dataclass(frozen=True)
class Span:
    """Rows of a source tensor. They are consecutive, but for the gate and up of gpt-oss, which alternate."""

    module: str
    shape: tuple[int, ...]  # of the whole tensor, with matrices as [out, in]
    rows: range
    conv1d: bool = False  # the file holds it as [in, out]
    columns: range | None = None  # where only some are meant
    stored_shape: tuple[int, ...] | None = None  # where the file has an axis of length 1 that `shape` lacks


# From a weight's shape, and which matrix of a stack is wanted, to that matrix's rows in order.
Rule = Callable[[ModelSpec, tuple[int, ...], int], list[Span]]


def whole(module: str, conv1d: bool = False) -> Rule:
    """A tensor for each matrix. `{expert}` stands for its number."""

    def spans(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
        return [Span(module.format(expert=matrix), shape[-2:], range(shape[-2:][0]), conv1d)]

    return spans


def part(module: str, index: int = 0, of: int = 1) -> Rule:
    """One of the equal runs of rows in a fused matrix, or in each matrix of a stack."""

    def spans(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
        *stack, rows, columns = shape
        first = (matrix * of + index) * rows
        return [Span(module, (*stack, of * rows, columns), range(first, first + rows))]

    return spans


def squeezed(module: str, axis: int) -> Rule:
    """A tensor that has one more axis, of length 1, as a depthwise convolution's kernel does."""

    def spans(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
        return [Span(module, shape, range(shape[0]), stored_shape=(*shape[:axis], 1, *shape[axis:]))]

    return spans


def concatenated(modules: Sequence[str], heights: Sequence[int], columns: int) -> list[Span]:
    """Whole matrices, one below the other. One of no height is not there."""
    return [Span(module, (rows, columns), range(rows)) for module, rows in zip(modules, heights, strict=True) if rows]


def ungrouped(module: str, shape: tuple[int, ...], heights: Sequence[int]) -> list[list[Span]]:
    """A matrix that repeats runs of these heights, group after group. For each run, its rows in every group."""
    starts = range(0, shape[0], sum(heights))
    runs = zip(accumulate(heights, initial=0), heights, strict=False)
    return [[Span(module, shape, range(at + first, at + first + rows)) for at in starts] for first, rows in runs]


def separate_qkv(*modules: str) -> Rule:
    def spans(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
        return concatenated(modules, [heads * spec.head_size for heads in spec.attention(0).qkv_heads[:3]], shape[1])

    return spans


def grouped_qkv(module: str) -> Rule:
    """For each KV head in turn: its queries, its key, its value."""

    def spans(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
        size = spec.head_size
        return list(chain(*ungrouped(module, shape, (spec.heads // spec.kv_heads * size, size, size))))

    return spans


def mla_up(module: str, values: bool) -> Rule:
    """For each head in turn: the expansion of its key, then of its value."""

    def spans(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
        assert spec.mla
        keys, both = spec.mla.qk_nope_head_dim, spec.mla.qk_nope_head_dim + spec.mla.v_head_dim
        head = range(matrix * both, (matrix + 1) * both)
        return [Span(module, (spec.heads * both, spec.mla.kv_lora_rank), head[keys:] if values else head[:keys])]

    return spans


# A string is `whole`. Of a tuple of spellings, the first that the files have is taken.
Spelling = str | Rule | tuple[str | Rule, ...]


def ffn(name: str, module: str) -> dict[str, Spelling]:
    return {f"{name}.{matrix}": f"{module}.{matrix}_proj" for matrix in ("gate", "up", "down")}


def experts(module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> dict[str, Spelling]:
    """A tensor for each expert, or the stacks that transformers 5 holds in memory and can also save."""
    return {
        "router": (f"{module}.gate", "mlp.gate"),
        "experts.gate": (f"{module}.experts.{{expert}}.{gate}", part("mlp.experts.gate_up_proj", 0, of=2)),
        "experts.up": (f"{module}.experts.{{expert}}.{up}", part("mlp.experts.gate_up_proj", 1, of=2)),
        "experts.down": (f"{module}.experts.{{expert}}.{down}", part("mlp.experts.down_proj")),
    }


def fused_ffn(module: str, name: str = "ffn") -> dict[str, Spelling]:
    return {f"{name}.gate": part(module, 0, of=2), f"{name}.up": part(module, 1, of=2)}
