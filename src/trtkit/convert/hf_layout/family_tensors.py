"""A family's weights as the tensors of its Hugging Face model."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from trtkit.convert.hf_layout.files import HfFiles, PlannedWeight
from trtkit.convert.model import Model
from trtkit.convert.restore import RestoredSpan, restored_spans
from trtkit.model.formats import FLOAT_FORMATS, WeightFormat
from trtkit.model.weights import WeightInfo
from trtkit.progress import counted


class FamilyTensors:
    def __init__(self, model: Model, dtype: str, format_of: Callable[[WeightInfo], WeightFormat]) -> None:
        self._model, self._description = model, model.description
        self._spans = list(self._named_spans())
        self.planned = []
        for name, rows in self._spans:
            weight = rows.weight
            # transformers and TensorRT-LLM hold a router in the model's own type.
            held = FLOAT_FORMATS[dtype] if weight.role == "router" else format_of(weight)
            transposed = rows.span.conv1d and not weight.bias_of
            self.planned.append(PlannedWeight(name, rows.shape, held, transposed, row_parallel=weight.row_parallel))

    def write(self, files: HfFiles) -> None:
        for name, span in counted(self._spans, "Exporting", len(self._spans)):
            for start, weight in span.runs(self._model, self._description.family):
                matrix, row = divmod(start, span.shape[-2:][0])
                files.store(name, matrix, range(row, row + len(weight.values)), weight)

    def _named_spans(self) -> Iterator[tuple[str, RestoredSpan]]:
        family, _, spec = self._description
        for weight in self._model.weights.values():
            if weight.role == "head" and spec.tied_head:
                continue
            # A bias that belongs to no matrix is a parameter by itself.
            suffix = ".bias" if weight.bias_of else "" if weight.role == "bias" else ".weight"
            # A family lists the spelling of its released files first. Queries that are not compressed have the other.
            mla = None if weight.layer is None else spec.attention(weight.layer).mla
            spelling = -1 if mla and not mla.q_lora_rank and weight.kind == "query" else 0
            for matrix in range(weight.stack_shape[0]):
                spans = family.spellings(spec, weight.bias_of or weight, matrix)[spelling]
                for rows in restored_spans(weight, matrix, spans):
                    is_outside = rows.span.module in ("lm_head", "embed_out")
                    yield ("" if is_outside else f"{family.holder}.") + rows.span.module + suffix, rows
