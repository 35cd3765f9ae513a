"""An equivalent model whose weights are easier to round, with the same architecture.

An RMS norm without a weight commutes with a rotation. So each norm's weight goes into the matrices that read it, and
the residual stream is rotated at random, which spreads outliers over all channels, as in QuaRot. An FFN's hidden
channels cannot be rotated, and are scaled so that the columns of `down` have one length.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from trtkit.convert.model import Model
from trtkit.convert.values import all_finite, cast
from trtkit.errors import TrtkitError
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight, WeightInfo, weight_name
from trtkit.progress import counted
from trtkit.quantize.tuning.matrices import read_matrix
from trtkit.quantize.tuning.resumable import whole_file
from trtkit.storage.tensorfile import TensorFile, TensorInfo, TensorWriter

_FFNS = ("ffn", "experts", "shared")
# By the kind of each matrix that reads the residual stream, the norm in between.
_NORMS = {
    **dict.fromkeys(("qkv", "query_down", "query", "kv_down"), "attention_norm"),
    **dict.fromkeys(("router", "shared_gate"), "ffn_norm"),
    **{f"{ffn}.{kind}": "ffn_norm" for ffn in _FFNS for kind in ("gate", "up")},
    "head": "final_norm",
}
_WRITERS = ("out", *(f"{ffn}.down" for ffn in _FFNS))
_TABLES = ("embedding", "positions")
_UNCHANGED = ("query_norm", "key_norm", "kv_norm", "key_up", "value_up", "router.choice_bias")
_KNOWN = {*_NORMS, *_NORMS.values(), *_WRITERS, *_TABLES, *_UNCHANGED}
_WIDEST_SCALING = 4  # from the median column, either way


def should_rotate(model: Model, recipe: Recipe) -> bool:
    """Only where the head is quantized, and so no longer tied to the embedding, does it cost no bytes."""
    if model.tree or recipe.format is None or recipe.format.bits != 4 or not recipe.covers(model.weights["head"]):
        return False
    plain_blocks = all(x.norm == "rms" and x.block == "sequential" for x in model.description.spec.layer_specs)
    return plain_blocks and all((weight.bias_of or weight).kind in _KNOWN for weight in model.weights.values())


def rotated(model: Model, file: Path) -> Model:
    """Its weights are held in `file`, unless an earlier run left them there."""
    if not file.exists():
        with whole_file(file) as partial:
            _write(model, partial)
    tensors = TensorFile(file)

    def block(name: str, rows: range, matrix: int) -> Weight:
        first = matrix * model.weights[name].stack_shape[1]
        return Weight.floats(tensors.read(name, range(first + rows.start, first + rows.stop)))

    spec = replace(model.description.spec, tied_head=False)
    return replace(model, manifest=replace(model.manifest, spec=spec), block=block)


def _write(model: Model, file: Path) -> None:
    rotation, formats = _Rotation(model), Recipe().formats_of(model.weights.values(), model.manifest.dtype)
    writer = TensorWriter(file, {name: TensorInfo(x.shape, formats[name].dtype) for name, x in model.weights.items()})
    for name, weight in counted(model.weights.items(), "Rotating the residual stream", len(model.weights)):
        first_row = 0
        for rows in rotation.runs(weight):
            if not all_finite(values := cast(rows.numpy(), formats[name].dtype)):
                raise TrtkitError(f"{name} does not fit {formats[name]} once it is rotated. Use --dtype bfloat16.")
            writer.write(name, values, first_row)
            first_row += len(rows)


class _Rotation:
    def __init__(self, model: Model) -> None:
        self._model, size = model, model.manifest.spec.hidden_size
        generator = torch.Generator().manual_seed(0)
        self._matrix: torch.Tensor = torch.linalg.qr(torch.randn(size, size, generator=generator)).Q

    def runs(self, weight: WeightInfo) -> Iterator[torch.Tensor]:
        """The new weight's rows in order. Those as many as the vocabulary come a run at a time."""
        for matrix in range(weight.stack_shape[0]):
            for rows in weight.row_runs() if weight.kind in (*_TABLES, "head") else [None]:
                yield self._transformed(weight, matrix, read_matrix(self._model, weight, matrix, rows))

    def _transformed(self, weight: WeightInfo, matrix: int, values: torch.Tensor) -> torch.Tensor:
        owner = weight.bias_of or weight
        if owner.kind in _TABLES:
            return values @ self._matrix
        if owner.kind in _NORMS.values():
            return torch.full_like(values, _magnitude(values))
        if owner.kind in _WRITERS:
            values = self._matrix.T @ values
        elif not weight.bias_of and (norm := self._norm_before(weight)) is not None:
            values = values * (norm / _magnitude(norm)) @ self._matrix
        for ffn in _FFNS:
            if weight.kind == f"{ffn}.down":
                values = values * self._channel_scales(ffn, weight, matrix)
            elif owner.kind == f"{ffn}.up":
                values = values / self._channel_scales(ffn, weight, matrix).view(-1, *[1] * (values.ndim - 1))
        return values

    def _norm_before(self, weight: WeightInfo) -> torch.Tensor | None:
        weights = self._model.weights
        is_expansion = weight.kind == "query" and weight_name("query_down", weight.layer) in weights
        if weight.kind not in _NORMS or is_expansion:
            return None
        return read_matrix(self._model, weights[weight_name(_NORMS[weight.kind], weight.layer)])

    def _channel_scales(self, ffn: str, weight: WeightInfo, matrix: int) -> torch.Tensor:
        """At least 1, so that no activation grows towards the end of float16's range."""
        weights = self._model.weights
        lengths = read_matrix(self._model, weights[weight_name(f"{ffn}.down", weight.layer)], matrix).norm(dim=0)
        # Without a gate, the activation function lies between the two matrices.
        if weight_name(f"{ffn}.gate", weight.layer) not in weights or not (median := float(lengths.median())):
            return torch.ones_like(lengths)
        lengths = lengths.clamp(median / _WIDEST_SCALING, median * _WIDEST_SCALING)
        return torch.div(lengths.max(), lengths)


def _magnitude(norm: torch.Tensor) -> float:
    """The power of two that stays in a norm, so that its matrices keep about their size."""
    return float(norm.square().mean().sqrt().log2().round().exp2()) or 1.0
