"""Everything about a model that decides its arithmetic, in terms that no family owns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from trtkit.model.cache_spec import CacheSpec, StateSpec
from trtkit.model.layers import (
    Activation,
    AttentionSpec,
    Block,
    Experts,
    FfnSpec,
    GatedDeltaNet,
    LayerSpec,
    Mamba2,
    Mla,
    NormKind,
    Rope,
)

# The settings in which layers may differ.
LAYER_SETTINGS = frozenset({
    "heads", "kv_heads", "head_size", "attention_scale", "sliding_window", "rope", "qk_norm", "qkv_bias", "out_bias",
    "attention_softcap", "mla", "ffn_width", "activation", "gated", "ffn_bias", "experts", "block", "norm",
    "wide_qk_norm", "value_norm", "keys_as_values", "kv_source", "attention_sinks", "attention_gate",
    "delta_net", "mamba", "has_mixer", "has_ffn",
})  # fmt: skip
_NESTED = {"rope": Rope, "mla": Mla, "experts": Experts, "delta_net": GatedDeltaNet, "mamba": Mamba2}


@dataclass(frozen=True)
class Override:
    """Some layers' own value for a setting."""

    setting: str
    value: Any
    layers: tuple[int, ...]


@dataclass(frozen=True)
class ModelSpec:
    """Flat, as a config.json is: the settings are those of the usual layer, and `overrides` has the exceptions.

    Families write these fields. What computes or counts a layer reads `layer_specs`, which explain them.
    """

    family: str
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_width: int
    max_positions: int
    attention_scale: float

    block: Block = "sequential"
    norm: NormKind = "rms"  # the final norm's too
    norm_eps: float = 1e-5
    activation: Activation = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    ffn_bias: bool = False
    tied_head: bool = False

    positions: Literal["rope", "learned", "alibi"] = "rope"
    rope: Rope | None = None
    sliding_window: int = 0
    qk_norm: bool = False
    mla: Mla | None = None
    experts: Experts | None = None

    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what is added to the residual
    attention_softcap: float = 0.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0

    overrides: tuple[Override, ...] = ()

    # A recurrent mixer takes the place of attention.
    delta_net: GatedDeltaNet | None = None
    mamba: Mamba2 | None = None
    has_mixer: bool = True
    has_ffn: bool = True

    wide_qk_norm: bool = False
    value_norm: bool = False
    keys_as_values: bool = False
    kv_source: int | None = None
    attention_sinks: bool = False
    attention_gate: bool = False
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702

    final_norm: bool = True
    embedding_size: int = 0  # of the embedding and the head, if `project_in` and `project_out` lead to another width
    layer_embedding_size: int = 0  # a token has an embedding of this width for each layer, added at the layer's end
    layer_scalar: bool = False  # each layer ends by multiplying the residual by a learned number

    def __post_init__(self) -> None:
        if unknown := {override.setting for override in self.overrides} - LAYER_SETTINGS:
            raise ValueError(f"layers cannot differ in {min(unknown)}")

    def overriding(self, layers: Iterable[int], **settings: Any) -> ModelSpec:
        """The same model, but that `layers` have these settings. Of two overrides for a layer, the later one holds."""
        chosen = tuple(sorted(set(layers)))
        added = [
            Override(setting, value, chosen)
            for setting, value in settings.items()
            if any(getattr(self.uniform_as(layer), setting) != value for layer in chosen)
        ]
        return replace(self, overrides=tuple(sorted([*self.overrides, *added], key=lambda x: x.setting)))

    def with_windows(self, windows: Sequence[int]) -> ModelSpec:
        """`windows` has each layer's sliding window, with 0 for none. It may be empty, if no layer has one."""
        others = tuple(override for override in self.overrides if override.setting != "sliding_window")
        sizes = sorted(set(windows))
        spec = replace(self, sliding_window=sizes[0] if sizes else 0, overrides=others)
        for size in sizes[1:]:
            spec = spec.overriding((layer for layer, own in enumerate(windows) if own == size), sliding_window=size)
        return spec

    def uniform_as(self, layer: int) -> ModelSpec:
        """The model whose every layer is like this one."""
        return self._uniform(self._overrides_of(layer))

    @cached_property
    def uniform_specs(self) -> tuple[ModelSpec, ...]:
        """`uniform_as` for each layer. Like layers share one object."""
        applied = [self._overrides_of(layer) for layer in range(self.layers)]
        kinds = {indices: self._uniform(indices) for indices in set(applied)}
        return tuple(kinds[indices] for indices in applied)

    @cached_property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        return tuple(uniform._usual_layer for uniform in self.uniform_specs)

    @cached_property
    def caches(self) -> tuple[CacheSpec, ...]:
        return tuple(layer.cache for layer in self.layer_specs)

    @cached_property
    def caches_read(self) -> tuple[CacheSpec, ...]:
        """What each layer attends over, which is another's cache if it has a `kv_source`."""
        sources = (own.attention.kv_source if own.attention else None for own in self.layer_specs)
        return tuple(self.caches[layer if source is None else source] for layer, source in enumerate(sources))

    @cached_property
    def states(self) -> tuple[StateSpec | None, ...]:
        return tuple(layer.state for layer in self.layer_specs)

    @cached_property
    def attentions(self) -> dict[int, AttentionSpec]:
        """By layer, for the layers that have attention."""
        return {layer: own.attention for layer, own in enumerate(self.layer_specs) if own.attention}

    @cached_property
    def ffns(self) -> dict[int, FfnSpec]:
        """By layer, for the layers that have an FFN."""
        return {layer: own.ffn for layer, own in enumerate(self.layer_specs) if own.ffn}

    def attention(self, layer: int) -> AttentionSpec:
        return self.attentions[layer]

    def ffn(self, layer: int) -> FfnSpec:
        return self.ffns[layer]

    def readers_of(self, layer: int) -> list[int]:
        """The layers that attend over this one's KV cache: itself, and those whose `kv_source` it is."""
        return [layer, *(other for other, attention in self.attentions.items() if attention.kv_source == layer)]

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> ModelSpec:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        overrides = tuple(
            Override(**entry | {"value": _value(entry["setting"], entry["value"]), "layers": tuple(entry["layers"])})
            for entry in fields["overrides"]
        )
        settings = {name: _value(name, value) for name, value in fields.items() if name != "overrides"}
        return cls(**settings, overrides=overrides)

    def _overrides_of(self, layer: int) -> tuple[int, ...]:
        return tuple(index for index, override in enumerate(self.overrides) if layer in override.layers)

    def _uniform(self, indices: tuple[int, ...]) -> ModelSpec:
        applied = (self.overrides[index] for index in indices)
        return replace(self, overrides=(), **{override.setting: override.value for override in applied})

    @cached_property
    def _usual_layer(self) -> LayerSpec:
        attention = AttentionSpec(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            scale=self.attention_scale,
            window=self.sliding_window,
            rope=self.rope,
            alibi=self.positions == "alibi",
            qk_norm=self.qk_norm,
            qkv_bias=self.qkv_bias,
            out_bias=self.out_bias,
            softcap=self.attention_softcap,
            mla=self.mla,
            wide_qk_norm=self.wide_qk_norm,
            value_norm=self.value_norm,
            keys_as_values=self.keys_as_values,
            kv_source=self.kv_source,
            sinks=self.attention_sinks,
            output_gate=self.attention_gate,
        )
        swiglu = self.swiglu_limit, self.swiglu_alpha
        ffn = FfnSpec(self.ffn_width, self.activation, self.gated, self.ffn_bias, self.experts, *swiglu)
        mixer = self.delta_net or self.mamba or attention
        return LayerSpec(mixer if self.has_mixer else None, ffn if self.has_ffn else None, self.block, self.norm)


def _value(setting: str, stored: Any) -> Any:
    if setting not in _NESTED or stored is None:
        return stored
    return _NESTED[setting](**{name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()})
