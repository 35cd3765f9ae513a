"""What one decoder layer computes. Kernels and estimates read these, and never the model's settings for its layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from trtkit.model.cache_spec import CacheSpec

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
NormKind = Literal["rms", "layer"]  # layer norms have a bias
Block = Literal[
    "sequential",  # norm, attention, add; norm, FFN, add
    "sandwich",  # the same, with a norm before each add too
    "parallel",  # attention and FFN read one norm of the same residual
    "parallel_two_norms",  # the same, with a norm each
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

    @property
    def cache(self) -> CacheSpec:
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


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec  # what mixes information between tokens
    ffn: FfnSpec
    block: Block
    norm: NormKind

    @property
    def cache(self) -> CacheSpec:
        return self.mixer.cache
