"""What one decoder layer computes. Kernels and estimates read these, and never the model's settings for its layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from trtkit.model.cache_spec import NO_CACHE, CacheSpec, StateSpec

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_swiglu"]  # "relu2" is ReLU squared
NormKind = Literal["rms", "layer", "layer_no_bias"]
Block = Literal[
    "sequential",  # norm, attention, add; norm, FFN, add
    "sandwich",  # the same, with a norm before each add too
    "parallel",  # attention and FFN read one norm of the same residual
    "parallel_two_norms",  # the same, with a norm each
    "output_norms",  # attention, norm, add; FFN, norm, add
    "post_ln",  # attention, add, norm; FFN, add, norm. Each norm's result becomes the residual
]


@dataclass(frozen=True)
class Rope:
    """Rotary positions over the first `dims` channels of each head."""

    dims: int
    base: float = 10000.0
    interleaved: bool = False  # pairs are (2i, 2i + 1) instead of (i, i + dims / 2)
    scaling: Literal["none", "linear", "llama3", "yarn", "longrope"] = "none"
    factor: float = 1.0
    original_length: int = 0  # the context of pre-training, which llama3, yarn and longrope stretch
    beta_slow: float = 1.0  # also llama3's low_freq_factor
    beta_fast: float = 32.0  # also llama3's high_freq_factor
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    magnitude: float = 1.0  # multiplies cosines and sines
    truncate: bool = True  # yarn's ramp begins and ends at whole pairs
    still_pairs: int = 0  # so many of the slowest pairs do not rotate, as in "proportional" RoPE
    # A query is multiplied by 1 + beta * log(1 + position // original_length), as in Llama 4.
    query_scaling_beta: float = 0.0


@dataclass(frozen=True)
class Mla:
    """Multi-head latent attention. All heads share one compressed vector a token, and one key for RoPE."""

    q_lora_rank: int  # 0 where queries are not compressed
    kv_lora_rank: int
    qk_nope_head_dim: int  # a query or key head is these channels, then the rotated ones
    v_head_dim: int
    norm_eps: float = 1e-6


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    normalize: bool = True  # the chosen experts' weights are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    # "sigmoid" chooses by score + `router.choice_bias` and ranks a group by the sum of its two best experts;
    # "softmax" ranks a group by its best. Weights are the scores themselves.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    top_groups: int = 1
    shared_width: int = 0
    shared_gate: bool = False  # a learned sigmoid gate weighs the shared expert
    bias: bool = False  # each routed expert's matrices have one
    router_bias: bool = False  # added to the router's logits
    logit_scale: float = 1.0  # and then they are multiplied by this
    biased_choice: bool = False  # a softmax too chooses by score + `router.choice_bias`
    learned_scales: bool = False  # at the end, a weight is multiplied by its expert's `router.expert_scales`
    latent_size: int = 0  # routed experts work on rows of this width, between `to_latent` and `from_latent`
    # The router and the routed experts each read a norm of their own of the residual, and the outputs of the routed
    # and of the shared experts each have a norm before they are summed.
    own_norms: bool = False

    @property
    def has_choice_bias(self) -> bool:
        return self.scoring == "sigmoid" or self.biased_choice


@dataclass(frozen=True)
class GatedDeltaNet:
    """Linear attention by the gated delta rule. Each value head has a state of [key_size, value_size]."""

    key_heads: int  # each serves `value_heads / key_heads` neighbouring value heads
    value_heads: int
    key_size: int
    value_size: int
    conv_size: int = 4

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def conv_width(self) -> int:
        """The channels that go through the convolution: queries, keys, values."""
        return 2 * self.key_heads * self.key_size + self.value_width

    @property
    def state(self) -> StateSpec:
        return StateSpec(self.value_heads, self.key_heads, self.key_size, self.value_size, self.conv_size)


@dataclass(frozen=True)
class Mamba2:
    """A selective state space. Each head has a state of [head_size, state_size]."""

    heads: int
    head_size: int
    groups: int  # of neighbouring heads, which share B and C
    state_size: int
    conv_size: int = 4
    conv_bias: bool = True
    bias: bool = False  # of the input and output projections
    norm_groups: int = 1  # the gated norm takes each of so many runs of channels alone
    min_step: float = 0.0  # limits on the time step, after its softplus
    max_step: float = 0.0  # 0 for none

    @property
    def value_width(self) -> int:
        return self.heads * self.head_size

    @property
    def conv_width(self) -> int:
        """The channels that go through the convolution: x, B, C."""
        return self.value_width + 2 * self.groups * self.state_size

    @property
    def state(self) -> StateSpec:
        return StateSpec(self.heads, self.groups, self.state_size, self.head_size, self.conv_size)


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # multiplies q · k
    window: int  # the positions that a query sees, itself included; 0 for all
    rope: Rope | None
    alibi: bool
    qk_norm: bool  # an RMS norm over each query and key head, before RoPE
    qkv_bias: bool
    out_bias: bool
    softcap: float  # scores become softcap * tanh(score / softcap); 0 for none
    mla: Mla | None
    wide_qk_norm: bool = False  # `qk_norm` is one norm over all the query heads, and one over all the key heads
    value_norm: bool = False  # an RMS norm without a weight over each value head
    keys_as_values: bool = False  # values have no projection: they are the keys before their norm and RoPE
    kv_source: int | None = None  # an earlier layer whose keys and values this one reads, as it has none
    sinks: bool = False  # each head's softmax has one more, learned, logit, whose value is zero
    output_gate: bool = False  # the result is multiplied by the sigmoid of a projection of the input

    @property
    def qkv_heads(self) -> tuple[int, int, int, int]:
        """How many heads of queries, keys, values and output gates the `qkv` matrix makes, in that order."""
        keys = self.kv_heads if self.kv_source is None else 0
        return self.heads, keys, 0 if self.keys_as_values else keys, self.heads if self.output_gate else 0

    @property
    def cache(self) -> CacheSpec:
        if self.kv_source is not None:
            return NO_CACHE
        if mla := self.mla:
            key_size = mla.kv_lora_rank + self.head_size - mla.qk_nope_head_dim
            return CacheSpec(1, key_size, mla.kv_lora_rank, self.window, values_in_keys=True)
        return CacheSpec(self.kv_heads, self.head_size, self.head_size, self.window)


@dataclass(frozen=True)
class FfnSpec:
    width: int  # of a dense FFN; experts have their own
    activation: Activation
    gated: bool  # down(activation(gate x) * up x) instead of down(activation(up x))
    bias: bool
    experts: Experts | None
    # "clamped_swiglu" is g * sigmoid(alpha * g) * (u + 1), where g = min(gate, limit) and u = clip(up, ±limit).
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702


Recurrent = GatedDeltaNet | Mamba2


@dataclass(frozen=True)
class LayerSpec:
    """A layer that lacks its mixer or its FFN lacks that half's norms too."""

    mixer: AttentionSpec | Recurrent | None  # what mixes information between tokens
    ffn: FfnSpec | None
    block: Block
    norm: NormKind

    @property
    def attention(self) -> AttentionSpec | None:
        return self.mixer if isinstance(self.mixer, AttentionSpec) else None

    @property
    def recurrent(self) -> Recurrent | None:
        return None if isinstance(self.mixer, AttentionSpec) else self.mixer

    @property
    def experts(self) -> Experts | None:
        return self.ffn.experts if self.ffn else None

    @property
    def cache(self) -> CacheSpec:
        return self.attention.cache if self.attention else NO_CACHE

    @property
    def state(self) -> StateSpec | None:
        return self.recurrent.state if self.recurrent else None
