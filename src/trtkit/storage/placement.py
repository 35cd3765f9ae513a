"""Where each weight lies in a TensorRT-LLM checkpoint's rank files. Splitting and merging both follow this one map."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.model.formats import WeightFormat
from trtkit.model.layers import AttentionSpec
from trtkit.model.parallelism import Layout, size_choices
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory, weight_name
from trtkit.storage.manifest import MANIFEST

EMBEDDING_TENSOR, HEAD_TENSOR = "transformer.vocab_embedding.weight", "lm_head.weight"
# OPT-350m's. TensorRT-LLM has no such modules, so they are multiplied into those two when an engine is built.
PROJECT_IN_TENSOR, PROJECT_OUT_TENSOR = "transformer.project_in.weight", "transformer.project_out.weight"
_NORMS = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_layernorm",
    "attention_post_norm": "post_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_FFN_NORMS = {"sandwich": "pre_feedforward_layernorm", "parallel_two_norms": "mlp_layernorm"}


def stored_layout(details: dict[str, Any], folder: Path) -> Layout:
    """From the details of that folder's manifest."""
    try:
        return Layout(**details["layout"])
    except (KeyError, TypeError) as error:
        raise TrtkitError(f"{folder / MANIFEST} is damaged. Make the folder again.") from error


@dataclass(frozen=True)
class Piece:
    """The same rectangle from each of some matrices of a weight, as whole rows of a stored tensor.

    Every weight counts as a stack of matrices here: see `stack_shape`.
    """

    weight: str
    matrices: range
    rows: range
    columns: range
    transposed: bool = False
    rank: int = 0
    tensor: str = ""
    first_row: int = 0
    stride: int = 0  # the tensor's rows from one matrix to the next

    @property
    def size(self) -> int:
        return len(self.matrices) * len(self.rows) * len(self.columns)

    def overlap(self, matrix: int, rows: range) -> range:
        """Those of `rows` that this piece holds."""
        if matrix not in self.matrices:
            return range(0)
        return range(max(rows.start, self.rows.start), min(rows.stop, self.rows.stop))

    def stored_row(self, matrix: int, row: int) -> int:
        return self.first_row + (matrix - self.matrices.start) * self.stride + row - self.rows.start


def rank_file(rank: int) -> str:
    return f"rank{rank}.safetensors"


def scale_name(tensor: str) -> str:
    return tensor.removesuffix(".weight") + ".weights_scaling_factor"


def kv_scale_name(layer_in_stage: int) -> str:
    return f"transformer.layers.{layer_in_stage}.attention.kv_cache_scaling_factor"


Tensors = Iterator[tuple[str, list[Piece]]]  # each with the pieces that it is made of, from top to bottom


class Placement:
    """`shapes[rank]` has the tensors of one file, and `pieces[name]` every place where a weight is stored.

    A rule for a weight that the model lacks places nothing. A weight that the rules do not place whole is an error.
    """

    def __init__(self, spec: ModelSpec, layout: Layout) -> None:
        self._spec, self.layout, self.weights = spec, layout, inventory(spec)
        self._biases = {bias.bias_of.name: bias.name for bias in self.weights.values() if bias.bias_of}
        self.shapes: list[dict[str, tuple[int, ...]]] = [{} for _ in range(layout.ranks)]
        self.pieces: dict[str, list[Piece]] = {name: [] for name in self.weights}
        for rank in range(layout.ranks):
            stage, self._tp_rank = divmod(rank, layout.tp)
            for tensor, pieces in self._stage(stage):
                if pieces:
                    self._place_with_bias(rank, tensor, pieces)
        for name, weight in self.weights.items():
            if sum(piece.size for piece in self.distinct_pieces(name)) != math.prod(weight.shape):
                raise TrtkitError(f"TensorRT-LLM's checkpoint layout has no place for {name}, or not for all of it.")

    def distinct_pieces(self, name: str) -> list[Piece]:
        """Those that hold each of a weight's values once: without replicas on other ranks, or transposed copies."""
        plain = (piece for piece in self.pieces[name] if not piece.transposed)
        return list({(piece.matrices, piece.rows, piece.columns): piece for piece in plain}.values())

    def check_format(self, name: str, weight_format: WeightFormat) -> None:
        """Refuses a split that cuts one of the format's groups, or a byte of two codes."""
        weight, pieces = self.weights[name], self.pieces[name]
        if weight_format.quantized and (weight.role == "mla" or len(weight.shape) == 1):
            raise TrtkitError(f"A TensorRT-LLM checkpoint holds {name} only as floats, not as {weight_format}.")
        if weight_format.element == "int4" and (odd := next((x for x in pieces if len(x.rows) % 2), None)):
            raise TrtkitError(
                f"{name} cannot be {weight_format} at tp {self.layout.tp}: "
                f"a byte holds two rows, and a rank gets {len(odd.rows)} together."
            )
        if not (size := weight_format.group_size) or weight_format.has_group_index:
            return
        if any(piece.columns.start % size for piece in pieces):
            splits = (replace(self.layout, tp=tp) for tp in self.layout.working_tp_sizes(self._spec))
            matrices = [x for x in self.weights.values() if x.row_parallel and x.role == weight.role]
            matrices = [x for x in matrices if x.shape[-1] % size == 0]
            sizes = [split.tp for split in splits if all(split.columns_of(x) % size == 0 for x in matrices)]
            raise TrtkitError(
                f"This model cannot be split at tp {self.layout.tp} as {weight_format}: a rank's "
                f"{len(pieces[0].columns)} columns of {name} are not whole groups of {size}. "
                + size_choices("tp", sizes)
            )

    def _stage(self, stage: int) -> Tensors:
        if stage == 0:
            take = self._by_rows if self.layout.split_embedding else self._whole
            yield EMBEDDING_TENSOR, take("embedding")
            yield PROJECT_IN_TENSOR, self._whole("project_in")
            yield "transformer.position_embedding.weight", self._whole("positions")
        for index, layer in enumerate(self.layout.layers_of(self._spec, stage)):
            for tensor, pieces in self._layer(layer):
                yield f"transformer.layers.{index}.{tensor}", pieces
        if stage == self.layout.pp - 1:
            yield "transformer.ln_f.weight", self._whole("final_norm")
            yield PROJECT_OUT_TENSOR, self._whole("project_out")
            yield HEAD_TENSOR, self._by_rows("head")

    def _layer(self, layer: int) -> Tensors:
        own, attention, ffn = self._spec.layer_specs[layer], self._spec.attention(layer), self._spec.ffn(layer)
        ffn_norm = "post_attention_layernorm" if self.layout.hf_norm_names else _FFN_NORMS.get(own.block)
        for kind, module in (_NORMS | {"ffn_norm": ffn_norm or "post_layernorm"}).items():
            yield f"{module}.weight", self._whole(kind, layer)
        yield from self._mla(attention, layer) if attention.mla else self._attention(attention, layer)
        yield "attention.dense.weight", self._by_columns("out", layer)
        if ffn.experts:
            yield "mlp.router.weight", self._whole("router", layer)
            yield "mlp.router.e_score_correction_bias", self._whole("router.choice_bias", layer)
            yield from self._ffn("experts", layer, "mlp", fused=True)
            yield from self._ffn("shared", layer, "mlp.shared_expert", fused=True)
            yield "mlp.shared_expert_gate.weight", self._whole("shared_gate", layer)
        else:
            yield from self._ffn("ffn", layer, "mlp", fused=self.layout.fused_gate_up or not ffn.gated)

    def _attention(self, attention: AttentionSpec, layer: int) -> Tensors:
        heads, kv_heads, size, tp = attention.heads, attention.kv_heads, attention.head_size, self.layout.tp
        own_heads = _shard(heads, self._tp_rank, tp)
        # With more ranks than KV heads, neighbouring ranks hold the same one.
        kv_shards = min(tp, kv_heads)
        own_kv_heads = _shard(kv_heads, self._tp_rank * kv_shards // tp, kv_shards)
        (qkv,) = self._whole("qkv", layer)
        # For queries, keys and values: the heads that come before them in the matrix, and this rank's among them.
        sections = ((0, own_heads), (heads, own_kv_heads), (heads + kv_heads, own_kv_heads))
        rows = [range((before + own.start) * size, (before + own.stop) * size) for before, own in sections]
        yield "attention.qkv.weight", [replace(qkv, rows=section) for section in rows]
        yield "attention.q_layernorm.weight", self._whole("query_norm", layer)
        yield "attention.k_layernorm.weight", self._whole("key_norm", layer)

    def _mla(self, attention: AttentionSpec, layer: int) -> Tensors:
        heads = _shard(attention.heads, self._tp_rank, self.layout.tp)
        keys, values = (replace(self._whole(kind, layer)[0], matrices=heads) for kind in ("key_up", "value_up"))
        yield "attention.fused_a.weight", self._whole("query_down", layer) + self._whole("kv_down", layer)
        yield "attention.q_a_layernorm.weight", self._whole("query_norm", layer)
        yield "attention.kv_a_layernorm.weight", self._whole("kv_norm", layer)
        yield "attention.q_b_proj", self._by_rows("query", layer)
        yield "attention.k_b_proj_trans", [keys]
        yield "attention.kv_b_proj", [replace(keys, transposed=True), values]

    def _ffn(self, ffn: str, layer: int, module: str, fused: bool) -> Tensors:
        gate, up = self._by_rows(f"{ffn}.gate", layer), self._by_rows(f"{ffn}.up", layer)
        # TensorRT-LLM's `fc` goes through the activation, and its `gate` does not.
        yield f"{module}.fc.weight", up + gate if fused else gate
        yield f"{module}.gate.weight", [] if fused else up
        yield f"{module}.proj.weight", self._by_columns(f"{ffn}.down", layer)

    def _whole(self, kind: str, layer: int | None = None) -> list[Piece]:
        """Empty for a weight that this model lacks."""
        if (name := weight_name(kind, layer)) not in self.weights:
            return []
        matrices, rows, columns = self.weights[name].stack_shape
        return [Piece(name, range(matrices), range(rows), range(columns))]

    def _by_rows(self, kind: str, layer: int | None = None) -> list[Piece]:
        return [replace(x, rows=_shard(len(x.rows), *shard)) for x, shard in self._owned(kind, layer)]

    def _by_columns(self, kind: str, layer: int) -> list[Piece]:
        return [replace(x, columns=_shard(len(x.columns), *shard)) for x, shard in self._owned(kind, layer)]

    def _owned(self, kind: str, layer: int | None) -> Iterator[tuple[Piece, tuple[int, int]]]:
        """This rank's matrices of a weight, with which shard of each it takes, and out of how many."""
        for piece in self._whole(kind, layer):
            ep = self.layout.ep if self.weights[piece.weight].routed else 1
            shard, ep_rank = divmod(self._tp_rank, ep)
            yield replace(piece, matrices=_shard(len(piece.matrices), ep_rank, ep)), (shard, self.layout.tp // ep)

    def _place_with_bias(self, rank: int, tensor: str, pieces: list[Piece]) -> None:
        self._place(rank, tensor, pieces)
        # A bias follows its matrix's rows, so it is whole on every rank where the columns are split.
        if all(piece.weight in self._biases for piece in pieces):
            biases = [replace(piece, weight=self._biases[piece.weight], columns=range(1)) for piece in pieces]
            self._place(rank, tensor.removesuffix("weight") + "bias", biases)

    def _place(self, rank: int, tensor: str, pieces: list[Piece]) -> None:
        if tensor in self.shapes[rank]:
            raise ValueError(f"two rules place weights in {tensor}")
        last = pieces[-1]
        weight = self.weights[last.weight]
        # Experts keep an axis of their own, and each has all the pieces. Other stacks are laid end to end.
        stack = (len(last.matrices),) if weight.routed else ()
        heights = [len(piece.columns if piece.transposed else piece.rows) for piece in pieces]
        row = 0
        for piece, height in zip(pieces, heights, strict=True):
            placed = replace(piece, rank=rank, tensor=tensor, first_row=row, stride=sum(heights) if stack else height)
            self.pieces[piece.weight].append(placed)
            row += height * (1 if stack else len(piece.matrices))
        if weight.role == "head":
            row = -(-weight.shape[0] // self.layout.tp)  # the last ranks end in zero rows
        width = (len(last.columns),) if len(weight.shape) > 1 else ()
        self.shapes[rank][tensor] = (*stack, row, *width)


def _shard(size: int, index: int, count: int) -> range:
    each = -(-size // count)
    return range(min(index * each, size), min((index + 1) * each, size))
