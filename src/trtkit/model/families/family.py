"""What it takes to define a family."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.families.tensors import Rule, Span, Spelling, whole
from trtkit.model.parallelism import Layout
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo


@dataclass(frozen=True)
class Trtllm:
    """How TensorRT-LLM's engine backend knows a family."""

    architecture: str
    # The keys of config.json that the family adds or overrules.
    config: Callable[[ModelSpec, Config], dict[str, Any]] = lambda spec, config: {}
    layout: Layout = field(default_factory=Layout)
    pipelines: bool = True
    never: str = ""  # why it builds no model of this family
    # Variants that it cannot build: each completes "not with ...".
    gaps: Mapping[str, Callable[[ModelSpec], bool]] = field(default_factory=dict)

    def obstacle(self, spec: ModelSpec) -> str | None:
        if self.never:
            return self.never
        if (spec.experts or self.layout.fused_gate_up) and spec.activation != "silu":
            return "not with a fused FFN whose activation is not SiLU"
        return next((f"not with {variant}" for variant, applies in self.gaps.items() if applies(spec)), None)


NO_ENGINE = Trtllm("", never="it lacks this architecture")


@dataclass(frozen=True)
class Family:
    model_type: str
    title: str
    describe: Callable[[Config], ModelSpec]
    tensors: Mapping[str, Spelling]  # by our weight's name, less its `layers.N.`
    trtllm: Trtllm = NO_ENGINE
    layer_prefix: str = "layers"
    holder: str = "model"  # the module around the decoder in transformers' class
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers assumes for keys left out
    requires: Mapping[str, Any] = field(default_factory=dict)  # settings whose other values are refused
    # Settings of transformers' class that may go unread: they follow from others, or another switches them off.
    inert: frozenset[str] = frozenset()
    foreign: frozenset[str] = frozenset()  # settings of its relatives, which transformers ignores in this family
    outgrows_float16: bool = False  # whether its released models' activations do
    partial_rope: bool = False  # whether RoPE may leave some of a head's channels alone
    norm_offset: float = 0.0  # added to every norm's weight
    # Patterns for source tensors that are not part of the text model.
    ignored: Callable[[ModelSpec, Config], list[str]] = lambda spec, config: []

    @property
    def keeps_hf_layout(self) -> bool:
        """Whether its checkpoints are those of a model without a family. Only trtkit's own backends then read this."""
        return self.trtllm is NO_ENGINE

    def spellings(self, spec: ModelSpec, weight: WeightInfo, matrix: int) -> list[list[Span]]:
        """Each way in which a Hugging Face model may hold one matrix of a weight.

        A bias lies where its weight does, unless `tensors` has an entry for it.
        """
        prefix = "" if weight.layer is None else f"{self.layer_prefix}.{weight.layer}."
        rules = (whole(rule) if isinstance(rule, str) else rule for rule in self._rules(weight.kind))
        own = spec if weight.layer is None else spec.uniform_specs[weight.layer]
        return [[replace(x, module=prefix + x.module) for x in rule(own, weight.shape, matrix)] for rule in rules]

    def modules(self, kind: str) -> list[str]:
        """The names of a weight that is one whole tensor, such as the embedding."""
        return [rule for rule in self._rules(kind) if isinstance(rule, str)]

    def _rules(self, kind: str) -> tuple[str | Rule, ...]:
        known = self.tensors[kind]
        return known if isinstance(known, tuple) else (known,)
