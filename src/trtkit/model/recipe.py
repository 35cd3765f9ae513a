"""Which matrices are quantized, and to what."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from trtkit.errors import TrtkitError
from trtkit.model.formats import (
    FLOAT_FORMATS,
    FP32,
    INT4,
    INT4_GROUP_SIZES,
    INT8,
    WeightFormat,
    quantized_formats,
)
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.parallelism import Layout
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo

DEFAULT_QUANT, DEFAULT_LAYERS = "int8", "ffn"  # for a Hugging Face model
REPORT_QUANTS = ("int8", "fp8")  # the formats in which a report measures one by default
_ROLES = {"ffn": ("ffn",), "all": ("ffn", "attention", "head")}


@dataclass(frozen=True)
class Recipe:
    """A format for each matrix, and one for the KV cache. One of 4 bits must be `fitted` to its model."""

    quant: str = "none"  # the name of the usual `WeightFormat`, or "none" to keep floats
    layers: str = DEFAULT_LAYERS
    tuned: bool = False  # calibration chose the codes, so they are not all the nearest
    kept: tuple[str, ...] = ()  # each `WeightInfo.part_name` that stays in floating point
    kv_cache: KvFormat = AUTO_KV
    group_size: int | None = None  # of "int4"
    # By `WeightInfo.part_name`, the parts that are quantized to another format than the usual one.
    exceptions: dict[str, WeightFormat] = field(default_factory=dict, hash=False)
    imported_format: WeightFormat | None = None  # the usual format, where another tool chose the codes
    # Tuning rotated the residual stream and rescaled channels: the function is the source's, but no single weight is.
    rotated: bool = False
    # Another tool quantized only the FFN, and trtkit has rounded attention and the head to INT8.
    completed: bool = False

    def __post_init__(self) -> None:
        # JSON gives lists and dicts.
        object.__setattr__(self, "kept", tuple(self.kept))
        if isinstance(self.kv_cache, dict):
            object.__setattr__(self, "kv_cache", KvFormat(**self.kv_cache))
        if isinstance(self.imported_format, dict):
            object.__setattr__(self, "imported_format", WeightFormat(**self.imported_format))
        exceptions = {part: WeightFormat(**x) if isinstance(x, dict) else x for part, x in self.exceptions.items()}
        object.__setattr__(self, "exceptions", exceptions)
        if not all(own.quantized for own in (*exceptions.values(), *filter(None, [self.imported_format]))):
            raise ValueError("floats are listed in `kept`, without a format")
        if self.group_size not in (None, *INT4_GROUP_SIZES):
            raise TrtkitError(f"--group-size must be 64 or 128, not {self.group_size!r}.")
        if self.quant != "none" and self.format is None:
            raise TrtkitError(f"Unknown format {self.quant!r}. Choose {', '.join(quantized_formats())} or none.")
        if self.layers not in _ROLES:
            raise TrtkitError(f"Unknown choice of layers {self.layers!r}. Choose ffn or all.")

    @classmethod
    def imported(cls, formats: Mapping[WeightInfo, WeightFormat]) -> Recipe:
        """Describes another tool's checkpoint, given the format of every weight."""
        sizes: Counter[WeightFormat] = Counter()
        for weight, own in formats.items():
            if own.quantized:
                sizes[own] += math.prod(weight.shape)
        if not sizes:
            return cls()
        usual = max(sizes, key=sizes.__getitem__)
        layers = "all" if any(own.quantized and weight.role != "ffn" for weight, own in formats.items()) else "ffn"
        return cls(usual.name, layers, imported_format=usual).with_formats(formats)

    def __str__(self) -> str:
        words = ["not quantized"]
        if usual := self.format:
            weights = usual.weight_only
            words = [f"{weights} weights and activations" if usual.quantizes_activations else f"{weights} weight-only"]
            words.append(f"{self.layers} layers")
            if self.imported_format:
                words.append(f"imported, with attention in {INT8}" if self.completed else "imported")
            if self.tuned:
                words.append("tuned")
            words += [f"{count} of their parts in {own}" for own, count in Counter(self.exceptions.values()).items()]
            if self.kept:
                words.append(f"{len(self.kept)} of their parts kept as floats")
        if self.kv_cache.quantized:
            words.append(str(self.kv_cache))
        return ", ".join(words)

    @cached_property
    def format(self) -> WeightFormat | None:
        """Of the matrices that it covers, but for the exceptions and the head."""
        if self.imported_format and self.imported_format.name == self.quant:
            return self.imported_format
        usual = quantized_formats().get(self.quant)
        return replace(INT4, group_size=self.group_size) if usual == INT4 and self.group_size else usual

    @property
    def formats(self) -> list[WeightFormat]:
        """The usual format, then the others."""
        others = [*self.exceptions.values(), *[INT8] * self.completed]
        return list(dict.fromkeys([self.format, *others])) if self.format else []

    @property
    def may_be_rounded(self) -> bool:
        """Floats may, and so may block FP8: models that are released in it were trained so, and have no original."""
        return all(own.is_block_fp8 for own in self.formats)

    def completion(self, quant: str | None, layers: str | None) -> Recipe | None:
        """What these options make of another tool's codes, if they ask only for what it left in floats."""
        is_partial = self.imported_format and self.layers == "ffn" and not self.may_be_rounded
        is_asked_for = layers == "all" and quant in (None, INT8.name)
        return replace(self, layers="all", completed=True) if is_partial and is_asked_for else None

    @property
    def scales_inputs(self) -> bool:
        return any(own.quantizes_activations for own in self.formats)

    @property
    def is_calibrated(self) -> bool:
        return self.scales_inputs or self.kv_cache.quantized

    def covers(self, weight: WeightInfo) -> bool:
        return self.quantized_format_of(weight) is not None

    def quantized_format_of(self, weight: WeightInfo) -> WeightFormat | None:
        """None for a weight that stays in floating point."""
        if self.format is None or weight.part_name in self.kept:
            return None
        if exception := self.exceptions.get(weight.part_name):
            return exception
        if weight.role not in _ROLES[self.layers]:
            return None
        if self.completed and weight.role != "ffn":
            return INT8
        if weight.role == "head":
            # TensorRT-LLM computes the head in 16 bits, whatever its weights went through.
            return INT8 if self.format.bits < 8 else self.format.weight_only
        return self.format

    def format_of(self, weight: WeightInfo, dtype: str) -> WeightFormat:
        """In a checkpoint whose floats are `dtype`."""
        return self.quantized_format_of(weight) or (FP32 if weight.in_float32 else FLOAT_FORMATS[dtype])

    def formats_of(self, weights: Iterable[WeightInfo], dtype: str) -> dict[str, WeightFormat]:
        return {weight.name: self.format_of(weight, dtype) for weight in weights}

    def keeps_tied_head(self, spec: ModelSpec) -> bool:
        """A quantized head no longer equals the embedding."""
        return spec.tied_head and not self.covers(WeightInfo("head", (), "head"))

    def with_formats(self, formats: Mapping[WeightInfo, WeightFormat]) -> Recipe:
        """Gives those weights' parts those formats. Any float format stands for the model's own type."""
        plain = replace(self, kept=(), exceptions={})
        kept, exceptions = dict.fromkeys(self.kept), dict(self.exceptions)
        seen: dict[str, tuple[WeightInfo, WeightFormat | None]] = {}
        for weight, own in formats.items():
            part, wanted = weight.part_name, own if own.quantized else None
            other, its_format = seen.setdefault(part, (weight, wanted))
            if its_format != wanted:
                raise TrtkitError(
                    f"{weight.name} is {wanted or 'not quantized'} and {other.name} is {its_format or 'not'}, "
                    "but they are fused at run time, and so need one format."
                )
            kept.pop(part, None)
            exceptions.pop(part, None)
            if wanted == plain.quantized_format_of(weight):
                continue
            if wanted:
                exceptions[part] = wanted
            else:
                kept[part] = None
        return replace(self, kept=tuple(kept), exceptions=exceptions)

    def fitted(self, weights: Iterable[WeightInfo], layout: Layout | None = None) -> Recipe:
        """With INT4's group size chosen, and 8 bits for each part that does not consist of whole groups."""
        if (usual := self.format) is None or self.imported_format:
            return self
        if self.group_size and self.quant != INT4.name:
            raise TrtkitError(f"--group-size is for int4, and {self.quant} has no choice of groups. Leave it out.")
        if not usual.group_size:
            return self
        matrices = [weight for weight in weights if self.quantized_format_of(weight) == usual]
        sized = self
        if self.quant == INT4.name and not self.group_size:
            width = math.gcd(*map((layout or Layout()).columns_of, matrices))
            group_size = next((size for size in INT4_GROUP_SIZES if width % size == 0), INT4_GROUP_SIZES[-1])
            sized, usual = replace(self, group_size=group_size), replace(usual, group_size=group_size)
        wider = usual.wider
        misfits = {weight.part_name: wider for weight in matrices if not usual.fits(*weight.shape[-2:])}
        if matrices and all(weight.part_name in misfits for weight in matrices):
            rows, columns = matrices[0].shape[-2:]
            remedy = "Leave out --group-size, or use" if self.group_size == INT4.group_size else "Use"
            raise TrtkitError(
                f"No part of this model can be {self.quant}, which takes groups of {usual.group_size} columns: "
                f"{matrices[0].name}, for one, is {rows} x {columns}. {remedy} --quant {wider}."
            )
        return replace(sized, exceptions=self.exceptions | misfits)

    def mean_bits(self, weights: Iterable[WeightInfo], dtype: str) -> float:
        """Over the attention and FFN matrices that `layers` names, with their scales, as an engine holds them."""
        matrices = [weight for weight in weights if weight.role in _ROLES[self.layers] and weight.role != "head"]
        size = sum(self.format_of(weight, dtype).nbytes(weight.shape) for weight in matrices)
        return 8 * size / max(sum(math.prod(weight.shape) for weight in matrices), 1)
