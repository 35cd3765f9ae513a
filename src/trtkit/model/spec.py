"""Everything about a model that decides its arithmetic, in terms that no family owns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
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
    beta_slow: float = 1.0  # llama3's low_freq_factor, yarn's beta_slow
    beta_fast: float = 32.0  # llama3's high_freq_factor, yarn's beta_fast
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    magnitude: float = 1.0  # multiplies cosines and sines


@dataclass(frozen=True)
class Mla:
    """Multi-head latent attention. The cache holds `kv_lora_rank + rope.dims` values a token, shared by all heads."""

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
    first_layer: int = 0  # earlier layers have a dense FFN


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_width: int
    max_positions: int
    attention_scale: float  # multiplies q · k

    block: Block = "sequential"
    norm: Literal["rms", "layer"] = "rms"  # layer norms have a bias
    norm_eps: float = 1e-5
    activation: Activation = "silu"
    gated: bool = True  # down(activation(gate x) * up x) instead of down(activation(up x))
    qkv_bias: bool = False
    out_bias: bool = False
    ffn_bias: bool = False
    tied_head: bool = False

    positions: Literal["rope", "learned", "alibi"] = "rope"
    rope: Rope | None = None
    window_rope: Rope | None = None  # replaces `rope` in layers that have a window
    windows: tuple[int, ...] = ()  # for each layer, the positions a query sees, itself included; 0 for all
    qk_norm: bool = False  # an RMS norm over each query and key head, before RoPE
    mla: Mla | None = None
    experts: Experts | None = None

    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what is added to the residual
    attention_softcap: float = 0.0  # scores become cap * tanh(score / cap); 0 for none
    logit_scale: float = 1.0
    logit_softcap: float = 0.0

    def window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

    def rope_of(self, layer: int) -> Rope | None:
        return self.window_rope if self.window_rope and self.window(layer) else self.rope

    def experts_of(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer >= self.experts.first_layer else None

    @property
    def kv_values_per_token(self) -> int:
        """How many numbers one token adds to the cache of one layer."""
        if self.mla and self.rope:
            return self.mla.kv_lora_rank + self.rope.dims
        return 2 * self.kv_heads * self.head_size

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> ModelSpec:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        parts = {"rope": Rope, "window_rope": Rope, "mla": Mla, "experts": Experts}
        nested = {key: part(**_with_tuples(fields[key])) for key, part in parts.items() if fields.get(key)}
        return cls(**_with_tuples(fields) | nested)


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
