"""A Hugging Face model, read as the decoder's weights. Opening one checks all that its config and headers can show."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.importers import AnyTensor, QuantizedTensor, is_zero_bias, read_quantization
from trtkit.convert.importers.parts import keep_codes
from trtkit.convert.lora import Adapter, Update, combined
from trtkit.convert.settings import check_settings
from trtkit.convert.source_tensors import SourceTensor, equal, open_tensors, without_holder
from trtkit.convert.tensor_names import KV_SCALES, LEFTOVERS, known_cause, plain_name
from trtkit.convert.values import concatenate
from trtkit.errors import TrtkitError
from trtkit.model.families import describe, is_multimodal
from trtkit.model.families.tensors import Span
from trtkit.model.formats import FLOAT_FORMATS, WeightFormat, is_weight_float, to_float32
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight, WeightInfo, inventory, join_rows
from trtkit.storage.files import read_json
from trtkit.storage.source import CONFIG, Source, weight_files

_QUANTIZED_ROLES = ("attention", "ffn", "head")


@dataclass(frozen=True)
class SourceSpan:
    """A span, with the tensor that it was found in."""

    tensor: AnyTensor
    span: Span
    conv1d: bool  # codes never are, whatever the span says
    updates: Sequence[Update]

    @property
    def rows(self) -> range:
        return self.span.rows

    def read(self, rows: range) -> NDArray[Any]:
        tensor, span, between = self.tensor, self.span, _consecutive(rows)
        if span.stored_shape and len(tensor.shape) > 1:
            values = tensor.read().reshape(span.shape)[between.start : between.stop]
        else:
            values = tensor.read(between, self.conv1d) if isinstance(tensor, SourceTensor) else tensor.read(between)
        for update in self.updates:
            values = update.apply(values, between)
        return np.ascontiguousarray(values[:: rows.step] if span.columns is None else values[:, span.columns])

    def codes(self, tensor: QuantizedTensor, rows: range) -> Weight:
        """`tensor` is its own, in the format of its part."""
        codes = tensor.stack_rows(_consecutive(rows))
        return codes if rows.step == 1 else codes.select(np.arange(len(rows)) * rows.step)


class HuggingFaceModel:
    """`recipe` says which weights come with the codes that another tool gave them. Adapters leave none."""

    def __init__(self, source: Source, adapters: Sequence[Adapter] = ()) -> None:
        self._name = source.name
        self.config = read_json(source.folder / CONFIG)
        self.family, config, self.spec = description = describe(self.config, source.name)
        quantization = read_quantization(self.config, source.folder, source.name)
        config.read.add("quantization_config")
        ignored = [*LEFTOVERS, *self.family.ignored(self.spec, config), *(KV_SCALES if quantization else ())]
        check_settings(description)
        self.files = weight_files(source.folder)
        if not self.files:
            raise TrtkitError(
                f"{source.name} has no weights: neither model.safetensors, pytorch_model.bin nor an index."
            )
        stored = open_tensors(self.files)
        tensors: dict[str, AnyTensor] = dict(stored)
        if quantization:
            folded = quantization.fold({tensor.name: tensor for tensor in stored.values()})
            tensors = {plain_name(name): tensor for name, tensor in folded.items()}
        embeddings = [f"{module}.weight" for module in self.family.modules("embedding")]
        self._tensors = without_holder(tensors, embeddings, source.name)
        self._inventory = inventory(self.spec)
        self._refuse_known_causes()
        self._updates, replacements = combined(adapters)
        self._tie_head(replacements)

        self._used: set[str] = set()
        self.runs = {
            (weight.name, matrix): self._find(weight, matrix)
            for weight in self._inventory.values()
            for matrix in range(weight.stack_shape[0])
        }
        self._refuse_unused(ignored + self._other_modalities(), adapters)
        self._codes = self._kept_codes() if quantization and not adapters else {}
        self.recipe = Recipe.imported(self._formats()) if self._codes else Recipe()

    @property
    def dtype(self) -> str:
        """The float type that most weights have."""
        sizes: Counter[np.dtype[Any]] = Counter()
        for tensor in map(self._tensors.__getitem__, self._used):
            if isinstance(tensor, SourceTensor):
                sizes[tensor.dtype] += tensor.info.nbytes
            elif tensor.format.group_rows > 1:  # models that are released in block FP8 were trained in bfloat16
                return "bfloat16"
        return max(FLOAT_FORMATS, key=lambda name: sizes[FLOAT_FORMATS[name].dtype])

    def block(self, name: str, rows: range, matrix: int = 0) -> Weight:
        """As `Checkpoint.block`. Values keep the source's type, or are float32 where they had to be computed."""
        runs = self.runs[name, matrix]
        if self._inventory[name].transposed:
            return Weight.floats(np.ascontiguousarray(runs[0].read(runs[0].rows).T[rows.start : rows.stop]))
        wanted, first = [], 0
        for run in runs:
            if held := run.rows[max(rows.start - first, 0) : max(rows.stop - first, 0)]:
                wanted.append((run, held))
            first += len(run.rows)
        if self.recipe.covers(self._inventory[name]):
            return join_rows([run.codes(self._codes[run.tensor.name], held) for run, held in wanted])
        values = concatenate([run.read(held) for run, held in wanted])
        if self.family.norm_offset and self._inventory[name].role == "norm":
            values = to_float32(values) + np.float32(self.family.norm_offset)
        return Weight.floats(values)

    def origin(self, name: str, row: int, matrix: int = 0) -> str:
        """The source tensor that a row comes from."""
        runs = self.runs[name, matrix]
        ends = np.cumsum([len(run.rows) for run in runs])
        return runs[min(int(np.searchsorted(ends, row, side="right")), len(runs) - 1)].tensor.name

    def _kept_codes(self) -> dict[str, QuantizedTensor]:
        """A quantized embedding, router or expansion of MLA's cache is dequantized: no backend holds such codes."""
        parts: dict[str, dict[tuple[str, int], list[AnyTensor]]] = defaultdict(lambda: defaultdict(list))
        for (name, matrix), runs in self.runs.items():
            if self._may_keep_codes(weight := self._inventory[name]):
                parts[weight.part_name][weight.input_group, matrix] += [run.tensor for run in runs]
        fused = {name: [list(dict.fromkeys(tensors)) for tensors in part.values()] for name, part in parts.items()}
        downs = (runs for (name, _), runs in self.runs.items() if self._inventory[name].row_parallel)
        return keep_codes(fused, {run.tensor.name for runs in downs for run in runs}, self._name)

    def _may_keep_codes(self, weight: WeightInfo) -> bool:
        return weight.role in _QUANTIZED_ROLES and not (weight.role == "head" and self.spec.tied_head)

    def _formats(self) -> dict[WeightInfo, WeightFormat]:
        codes = {
            weight: self._codes.get(self.runs[name, 0][0].tensor.name) if self._may_keep_codes(weight) else None
            for name, weight in self._inventory.items()
        }
        floats = FLOAT_FORMATS[self.dtype]
        return {weight: tensor.format if tensor else floats for weight, tensor in codes.items()}

    def _tie_head(self, replacements: dict[str, SourceTensor]) -> None:
        """Gives a tied model both tensors, and unties it where they differ or an adapter makes them differ."""
        spellings = map(self.family.modules, ("embedding", "head"))
        modules = [next((x for x in names if f"{x}.weight" in self._tensors), names[0]) for names in spellings]
        keys = [f"{module}.weight" for module in modules]
        if self.spec.tied_head and (present := [self._tensors[key] for key in keys if key in self._tensors]):
            self._tensors = dict.fromkeys(keys, present[0]) | self._tensors
        for key, tensor in replacements.items():
            if key in self._tensors and (own := self._tensors[key].shape) != tensor.shape:
                raise TrtkitError(
                    f"The adapter's {tensor.name} has shape {list(tensor.shape)}, and that of {self._name} has "
                    f"{list(own)}. If training added tokens, call resize_token_embeddings on the base model, save it, "
                    "and give that. Otherwise give the base model that the adapter was trained on."
                )
        self._tensors |= replacements
        if self.spec.tied_head and all(key in self._tensors for key in keys):
            adapted = any(module in self._updates for module in modules)
            tied = not adapted and _equal(*(self._tensors[key] for key in keys))
            self.spec = replace(self.spec, tied_head=tied)

    def _find(self, weight: WeightInfo, matrix: int) -> list[SourceSpan]:
        owner = weight if weight.kind in self.family.tensors else weight.bias_of or weight
        is_bias = owner is not weight
        missing = []
        for spans in self.family.spellings(self.spec, owner, matrix):
            keys = [self._key(span.module, is_bias) for span in spans]
            if absent := [key for key in keys if key not in self._tensors]:
                missing += absent
            else:
                return [self._run(key, span, is_bias) for key, span in zip(keys, spans, strict=True)]
        raise TrtkitError(
            f"{self._name} lacks the tensor {self._full_name(missing[0])}, which its config calls for. "
            "Save the whole model with its language-model head, and use the config that is saved with it."
        )

    def _key(self, module: str, is_bias: bool) -> str:
        if is_bias:
            return f"{module}.bias"
        return module if module in self._tensors else f"{module}.weight"

    def _full_name(self, key: str) -> str:
        """With the prefix that the files give to such tensors."""
        top = key.partition(".")[0] + "."
        like = next(((known, tensor) for known, tensor in self._tensors.items() if known.startswith(top)), None)
        return like[1].name.removesuffix(like[0]) + key if like else key

    def _run(self, key: str, span: Span, is_bias: bool) -> SourceSpan:
        tensor = self._tensors[key]
        conv1d = span.conv1d and not is_bias and isinstance(tensor, SourceTensor)
        shape = span.shape[:1] if is_bias else span.stored_shape or span.shape
        if conv1d:
            shape = (*shape[:-2], shape[-1], shape[-2])
        if isinstance(tensor, SourceTensor) and not is_weight_float(tensor.dtype):
            raise TrtkitError(
                f"{tensor.name} in {self._name} is not float32, float16 or bfloat16, and its config does not say how "
                "it is quantized. Give the unquantized model."
            )
        if len(tensor.shape) == 1 < len(shape):
            raise TrtkitError(
                f"{tensor.name} in {self._name} is flat, as when FSDP saves one rank's shard of a matrix. "
                "Save the model again with the state dict type FULL_STATE_DICT."
            )
        if tensor.shape != shape:
            raise TrtkitError(
                f"{tensor.name} has shape {list(tensor.shape)}, and the config of {self._name} calls for "
                f"{list(shape)}. Use the config that was saved with these weights."
            )
        updates = [] if is_bias else self._updates.get(span.module, [])
        for update in updates:
            update.check(span.shape)
        self._used.add(key)
        return SourceSpan(tensor, span, conv1d, updates)

    def _refuse_known_causes(self) -> None:
        """Before a missing tensor, which is only their symptom, is found."""
        other_modalities = _matcher(self._other_modalities())
        if found := known_cause([key for key in self._tensors if not other_modalities(key)]):
            raise TrtkitError(f"{self._name} has {self._tensors[found[0]].name}: {found[1]}.")

    def _other_modalities(self) -> list[str]:
        """In a multimodal model, patterns for all the modules beside those of the text model."""
        if not is_multimodal(self.config):
            return []
        outer = (weight.bias_of or weight for weight in self._inventory.values() if weight.layer is None)
        spellings = (spans for weight in outer for spans in self.family.spellings(self.spec, weight, 0))
        own = [self.family.layer_prefix, *(span.module for spans in spellings for span in spans)]
        modules = {key.partition(".")[0] for key in self._tensors} - {name.partition(".")[0] for name in own}
        return [pattern for module in map(glob.escape, modules) for pattern in (module, f"{module}.*")]

    def _refuse_unused(self, ignored: list[str], adapters: Sequence[Adapter]) -> None:
        is_ignored = _matcher(ignored)
        spare = (key for key in self._tensors if key not in self._used and not is_ignored(key))
        unused = [self._tensors[key].name for key in spare if not is_zero_bias(self._tensors, key)]
        if unused:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise TrtkitError(
                f"{self._name} has {unused[0]}{more}, for which its config has no place. Leaving weights out could "
                "change the model, so use the config that belongs to these weights. If they are only left over from "
                "training, load the model in transformers, which drops them, and call save_pretrained."
            )
        for adapter in adapters:
            for module, update in adapter.updates.items():
                if f"{module}.weight" not in self._used and not is_ignored(module):
                    raise TrtkitError(
                        f"The adapter's {update.left.name} matches no matrix of {self._name}. "
                        "Give the base model that the adapter was trained on."
                    )


def _consecutive(rows: range) -> range:
    """From the first of these rows to the last."""
    return rows if rows.step == 1 else range(rows[0], rows[-1] + 1)


def _equal(first: AnyTensor, second: AnyTensor) -> bool:
    return first is second or (
        isinstance(first, SourceTensor) and isinstance(second, SourceTensor) and equal(first, second)
    )


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match
