"""The way back: the decoder's weights as the tensors of a Hugging Face model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trtkit.convert.model import Model
from trtkit.model.families.family import Family
from trtkit.model.families.tensors import Span
from trtkit.model.weights import Weight, WeightInfo

_BLOCK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Part:
    """A span, with the rows of a weight's matrix that belong there."""

    weight: WeightInfo
    matrix: int
    first_row: int
    span: Span

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole tensor, with matrices as [out, in]."""
        return self.span.shape[:1] if self.weight.name.endswith(".bias") else self.span.shape

    def blocks(self, model: Model, family: Family) -> Iterator[tuple[int, Weight]]:
        """Its values a block at a time, each with the row of the tensor at which it starts."""
        name, (_, height, width), span = self.weight.name, self.weight.stack_shape, self.span.rows
        if name.endswith(".key_up"):
            yield (
                span.start,
                Weight.floats(np.ascontiguousarray(model.block(name, range(height), self.matrix).values.T)),
            )
            return
        step = max(_BLOCK_ELEMENTS // width, 1)
        for start in range(0, len(span), step):
            rows = range(self.first_row + start, self.first_row + min(start + step, len(span)))
            block = model.block(name, rows, self.matrix)
            if family.norm_offset and self.weight.role == "norm":
                block = Weight.floats(block.dequantized() - np.float32(family.norm_offset))
            yield span.start + start, block


def parts_of(weight: WeightInfo, matrix: int, spans: list[Span]) -> Iterator[Part]:
    """`spans` is one of the family's spellings of that matrix."""
    first_row = 0
    for span in spans:
        yield Part(weight, matrix, first_row, span)
        first_row += len(span.rows)
