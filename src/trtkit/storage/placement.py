"""Where each weight lies in a TensorRT-LLM checkpoint's rank files. Splitting and merging both follow this one map."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.model.parallelism import Layout
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory
from trtkit.storage.manifest import MANIFEST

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


def input_scale_name(tensor: str) -> str:
    return tensor.removesuffix(".weight") + ".activation_scaling_factor"


def kv_scale_name(layer_in_stage: int) -> str:
    return f"transformer.layers.{layer_in_stage}.attention.kv_cache_scaling_factor"


class Placement:
    """`shapes[rank]` has the tensors of one file, and `pieces[name]` every place where a weight is stored."""

    def __init__(self, spec: ModelSpec, layout: Layout) -> None:
        self._spec, self._layout, self._weights = spec, layout, inventory(spec)
        self.shapes: list[dict[str, tuple[int, ...]]] = [{} for _ in range(layout.ranks)]
        self.pieces: dict[str, list[Piece]] = defaultdict(list)
        for rank in range(layout.ranks):
            stage, self._tp_rank = divmod(rank, layout.tp)
            for module, pieces in self._stage(stage):
                self._place_module(rank, module, pieces)

    def _stage(self, stage: int) -> Iterator[tuple[str, list[Piece]]]:
        spec, layout = self._spec, self._layout
        if stage == 0:
            take = self._by_rows if layout.split_embedding else self._whole
            yield "transformer.vocab_embedding.weight", take("embedding")
            yield "transformer.position_embedding.weight", self._whole("positions")
        for index, layer in enumerate(layout.layers_of(spec, stage)):
            for tensor, pieces in self._layer(layer):
                yield f"transformer.layers.{index}.{tensor}", pieces
        if stage == layout.pp - 1:
            yield "transformer.ln_f.weight", self._whole("final_norm")
            yield "lm_head.weight", self._by_rows("head")

    def _layer(self, layer: int) -> Iterator[tuple[str, list[Piece]]]:
        spec, prefix = self._spec, f"layers.{layer}"
        for ours, theirs in (_NORMS | {"ffn_norm": _FFN_NORMS.get(spec.block, "post_layernorm")}).items():
            yield f"{theirs}.weight", self._whole(f"{prefix}.{ours}")
        yield from self._mla(prefix) if spec.mla else self._attention(prefix)
        yield "attention.dense.weight", self._by_columns(f"{prefix}.out")
        if spec.experts_of(layer):
            yield "mlp.router.weight", self._whole(f"{prefix}.router")
            yield "mlp.router.e_score_correction_bias", self._whole(f"{prefix}.router.choice_bias")
            yield from self._ffn(f"{prefix}.experts", "mlp", fused=True)
            yield from self._ffn(f"{prefix}.shared", "mlp.shared_expert", fused=True)
            yield "mlp.shared_expert_gate.weight", self._whole(f"{prefix}.shared_gate")
        else:
            yield from self._ffn(f"{prefix}.ffn", "mlp", fused=self._layout.fused_gate_up or not spec.gated)

    def _attention(self, prefix: str) -> Iterator[tuple[str, list[Piece]]]:
        spec, tp = self._spec, self._layout.tp
        queries = _share(spec.heads, self._tp_rank, tp)
        # With more ranks than KV heads, neighbouring ranks hold the same one.
        holders = min(tp, spec.kv_heads)
        shared = _share(spec.kv_heads, self._tp_rank * holders // tp, holders)
        (qkv,) = self._whole(f"{prefix}.qkv")
        runs = ((0, queries), (spec.heads, shared), (spec.heads + spec.kv_heads, shared))
        rows = [range((at + run.start) * spec.head_size, (at + run.stop) * spec.head_size) for at, run in runs]
        yield "attention.qkv.weight", [replace(qkv, rows=run) for run in rows]
        yield "attention.q_layernorm.weight", self._whole(f"{prefix}.query_norm")
        yield "attention.k_layernorm.weight", self._whole(f"{prefix}.key_norm")

    def _mla(self, prefix: str) -> Iterator[tuple[str, list[Piece]]]:
        heads = _share(self._spec.heads, self._tp_rank, self._layout.tp)
        keys, values = (replace(self._whole(f"{prefix}.{x}_up")[0], matrices=heads) for x in ("key", "value"))
        yield "attention.fused_a.weight", self._whole(f"{prefix}.query_down") + self._whole(f"{prefix}.kv_down")
        yield "attention.q_a_layernorm.weight", self._whole(f"{prefix}.query_norm")
        yield "attention.kv_a_layernorm.weight", self._whole(f"{prefix}.kv_norm")
        yield "attention.q_b_proj", self._by_rows(f"{prefix}.query")
        yield "attention.k_b_proj_trans", [keys]
        yield "attention.kv_b_proj", [replace(keys, transposed=True), values]

    def _ffn(self, name: str, module: str, fused: bool) -> Iterator[tuple[str, list[Piece]]]:
        gate, up = self._by_rows(f"{name}.gate"), self._by_rows(f"{name}.up")
        # TensorRT-LLM's `fc` goes through the activation, and its `gate` does not.
        yield f"{module}.fc.weight", up + gate if fused else gate
        yield f"{module}.gate.weight", [] if fused else up
        yield f"{module}.proj.weight", self._by_columns(f"{name}.down")

    def _whole(self, name: str) -> list[Piece]:
        """Empty for a weight that this model lacks."""
        if name not in self._weights:
            return []
        matrices, rows, columns = self._weights[name].stack_shape
        return [Piece(name, range(matrices), range(rows), range(columns))]

    def _by_rows(self, name: str) -> list[Piece]:
        return [replace(piece, rows=_share(len(piece.rows), *part)) for piece, part in self._owned(name)]

    def _by_columns(self, name: str) -> list[Piece]:
        return [replace(piece, columns=_share(len(piece.columns), *part)) for piece, part in self._owned(name)]

    def _owned(self, name: str) -> Iterator[tuple[Piece, tuple[int, int]]]:
        """This rank's matrices of a weight, with which part of each it takes, and out of how many."""
        for piece in self._whole(name):
            ep = self._layout.ep if self._weights[name].routed else 1
            part, group = divmod(self._tp_rank, ep)
            yield replace(piece, matrices=_share(len(piece.matrices), group, ep)), (part, self._layout.tp // ep)

    def _place_module(self, rank: int, tensor: str, pieces: list[Piece]) -> None:
        if pieces:
            self._place(rank, tensor, pieces)
        # A bias follows its matrix's rows, so it is whole on every rank where the columns are split.
        biases = [replace(piece, weight=f"{piece.weight}.bias", columns=range(1)) for piece in pieces]
        if biases and biases[0].weight in self._weights:
            self._place(rank, tensor.removesuffix("weight") + "bias", biases)

    def _place(self, rank: int, tensor: str, pieces: list[Piece]) -> None:
        last = pieces[-1]
        # Experts keep an axis of their own, and each has all the pieces. Other stacks are laid end to end.
        stack = (len(last.matrices),) if self._weights[last.weight].routed else ()
        heights = [len(piece.columns if piece.transposed else piece.rows) for piece in pieces]
        row = 0
        for piece, height in zip(pieces, heights, strict=True):
            placed = replace(piece, rank=rank, tensor=tensor, first_row=row, stride=sum(heights) if stack else height)
            self.pieces[piece.weight].append(placed)
            row += height * (1 if stack else len(piece.matrices))
        if last.weight == "head":
            row = -(-self._spec.vocab_size // self._layout.tp)  # the last ranks end in zero rows
        width = (len(last.columns),) if len(self._weights[last.weight].shape) > 1 else ()
        self.shapes[rank][tensor] = (*stack, row, *width)


def _share(size: int, part: int, parts: int) -> range:
    each = -(-size // parts)
    return range(min(part * each, size), min((part + 1) * each, size))
