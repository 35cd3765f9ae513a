"""The way back: the decoder's weights as the tensors of a Hugging Face model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trtkit.convert.model import Model
from trtkit.model.families.family import Family
from trtkit.model.families.tensors import Span
from trtkit.model.row_runs import row_runs
from trtkit.model.weights import Weight, WeightInfo


@dataclass(frozen=True)
class RestoredSpan:
    """A span of a Hugging Face tensor, with the rows of a weight's matrix that belong there."""

    weight: WeightInfo
    matrix: int
    first_row: int
    span: Span

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole tensor, with matrices as [out, in]."""
        return self.span.shape[:1] if self.weight.bias_of else self.span.shape

    def runs(self, model: Model, family: Family) -> Iterator[tuple[int, Weight]]:
        """Its values a run of rows at a time, each with the row of the tensor at which it starts."""
        name, (_, height, width), span = self.weight.name, self.weight.stack_shape, self.span.rows
        if self.weight.transposed:
            whole = model.block(name, range(height), self.matrix)
            yield span.start, Weight.floats(np.ascontiguousarray(whole.values.T))
            return
        for run in row_runs(len(span), width, multiple=8):  # exports pack up to eight rows of 4-bit codes in a word
            values = model.block(name, range(self.first_row + run.start, self.first_row + run.stop), self.matrix)
            if family.norm_offset and self.weight.role == "norm":
                values = Weight.floats(values.dequantized() - np.float32(family.norm_offset))
            yield span.start + run.start, values


def restored_spans(weight: WeightInfo, matrix: int, spans: list[Span]) -> Iterator[RestoredSpan]:
    """`spans` is one of the family's spellings of that matrix."""
    first_row = 0
    for span in spans:
        yield RestoredSpan(weight, matrix, first_row, span)
        first_row += len(span.rows)
