"""How a model is split over ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trtkit.errors import TrtkitError
from trtkit.model.layers import LayerSpec
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo


@dataclass(frozen=True)
class Layout:
    """How a model is split, and the choices that TensorRT-LLM makes by family."""

    tp: int = 1
    pp: int = 1
    ep: int = 1  # the `tp` ranks form this many groups, each with its own experts
    fused_gate_up: bool = False  # a dense FFN's two input matrices are one tensor
    split_embedding: bool = False
    hf_norm_names: bool = False  # the norm before the FFN is `post_attention_layernorm`

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    def layers_of(self, spec: ModelSpec, stage: int) -> range:
        each, longer = divmod(spec.layers, self.pp)
        first = stage * each + min(stage, longer)
        return range(first, first + each + (stage < longer))

    def columns_of(self, weight: WeightInfo) -> int:
        """That one rank holds."""
        shards = self.tp // (self.ep if weight.routed else 1) if weight.row_parallel else 1
        return weight.shape[-1] // shards

    def obstacle(self, spec: ModelSpec) -> str | None:
        """Why the model cannot be split over `tp` and `ep` ranks."""
        if self.tp % self.ep:
            return f"ep {self.ep} does not divide it"
        sizes = [size for layer in dict.fromkeys(spec.layer_specs) for size in self._split_sizes(layer)]
        if self.split_embedding:
            sizes.append((spec.vocab_size, self.tp, "{} embedding rows"))
        return next((f"{what.format(size)} do not divide evenly" for size, parts, what in sizes if size % parts), None)

    def _split_sizes(self, layer: LayerSpec) -> Iterator[tuple[int, int, str]]:
        """Each size that is sharded, the number of shards, and what an error calls it."""
        tp = self.tp
        if attention := layer.attention:
            yield attention.heads, tp, "{} attention heads"
            if attention.kv_heads >= tp or tp % attention.kv_heads:
                yield attention.kv_heads, tp, "{} KV heads"
        if state := layer.state:
            yield state.heads, tp, "a recurrent layer's {} heads"
            yield state.key_heads, tp, "a recurrent layer's {} groups of heads"
        if experts := layer.experts:
            yield experts.width, tp // self.ep, "an expert's {} columns"
            yield experts.shared_width, tp, "the shared expert's {} columns"
        elif layer.ffn:
            yield layer.ffn.width, tp, "{} FFN columns"

    def working_tp_sizes(self, spec: ModelSpec) -> list[int]:
        fewest_heads = min((mixer.heads for mixer in (*spec.attentions.values(), *spec.states) if mixer), default=1)
        return [tp for tp in range(1, fewest_heads + 1) if not replace(self, tp=tp).obstacle(spec)]

    def check(self, spec: ModelSpec) -> None:
        for option, size in (("tp", self.tp), ("pp", self.pp), ("ep", self.ep)):
            if not isinstance(size, int) or size < 1:
                raise TrtkitError(f"{option} must be a whole number of at least 1, not {size!r}.")
        if self.pp > spec.layers:
            raise TrtkitError(f"pp {self.pp} is more than the model's {spec.layers} layers.")
        counts = [layer.experts.count for layer in spec.layer_specs if layer.experts]
        if self.ep > 1 and not counts:
            raise TrtkitError("ep splits a mixture of experts, and this model has none. Use tp or pp.")
        if (count := math.gcd(*counts)) % self.ep:
            sizes = [ep for ep in range(1, count + 1) if count % ep == 0]
            raise TrtkitError(f"ep {self.ep} does not divide {count} experts. {size_choices('ep', sizes)}")
        if obstacle := self.obstacle(spec):
            remedy = size_choices("tp", self.working_tp_sizes(spec))
            raise TrtkitError(f"This model cannot be split at tp {self.tp}: {obstacle}. {remedy}")


def size_choices(option: str, sizes: list[int]) -> str:
    return f"Sizes of {option} that work: {', '.join(map(str, sizes))}." if sizes else "Choose a smaller ep."
