"""A `Model`, with or without a family, as the parameters of transformers' network."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers

from trtkit.convert.model import Model
from trtkit.convert.module_tree.model import TreeWeights
from trtkit.convert.module_tree.skeleton import build_skeleton
from trtkit.convert.restore import RestoredSpan, restored_spans
from trtkit.errors import TrtkitError
from trtkit.model.families.portable import portable_config
from trtkit.model.spec import ModelSpec


class MatrixId(NamedTuple):
    """A weight's or a parameter's name, and which matrix of its stack is meant: 0 if it is no stack."""

    name: str
    matrix: int


def transformers_has(model: Model) -> bool:
    if not isinstance(model.manifest.spec, ModelSpec):
        return True
    return portable_config(model.description, "float32")["model_type"] in transformers.CONFIG_MAPPING


class NetworkWeights:
    """`tree` reads through `model.block` whenever a parameter is loaded, and dequantizes."""

    def __init__(self, model: Model) -> None:
        if isinstance(model.manifest.spec, ModelSpec):
            self.tree, starts = _of_family(model)
        else:
            raise NotImplementedError
        # For each matrix of a parameter, the model's matrices that have rows in it, and those that begin in it.
        self.within: dict[MatrixId, dict[MatrixId, None]] = defaultdict(dict)
        self.beginning: dict[MatrixId, dict[MatrixId, None]] = defaultdict(dict)
        for tensor, own, is_first in starts:
            layers = set()
            for parameter in self._parameters(tensor):
                self.within[parameter][own] = None
                # One tensor may be cut into several parameters with one input, or be shared by several layers.
                if is_first and (layer := self.tree.outline.matrices[parameter.name].layer) not in layers:
                    self.beginning[parameter][own] = None
                    layers.add(layer)

    def _parameters(self, tensor: MatrixId) -> Iterator[MatrixId]:
        stored, matrices = self.tree.weights[tensor.name], self.tree.outline.matrices
        for name in stored.parameters:
            if name in matrices and matrices[name].role != "embedding":
                yield MatrixId(name, tensor.matrix if stored.expert is None else stored.expert)


# A matrix of a stored tensor, one of the model's that has rows in it, and whether its first row is among them.
_Holding = tuple[MatrixId, MatrixId, bool]


def _of_family(model: Model) -> tuple[TreeWeights, list[_Holding]]:
    """In whichever of the family's spellings this release of transformers holds in memory."""
    config, owner, family = _config(model), model.manifest.source, model.description.family
    spans = _spans_by_tensor(model, build_skeleton(config, owner))

    def read(name: str) -> torch.Tensor:
        tensor = torch.empty(spans[name][0].shape)
        rows = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor
        for restored in spans[name]:
            for start, run in restored.runs(model, family):
                rows[start : start + len(run.values)] = torch.from_numpy(run.dequantized())
        return tensor.T if _is_conv1d(spans[name][0]) else tensor

    shapes = {name: first.shape[:: -1 if _is_conv1d(first) else 1] for name, (first, *_) in spans.items()}
    holdings = [
        (MatrixId(name, x.span.rows.start // x.shape[-2]), MatrixId(x.weight.name, x.matrix), x.first_row == 0)
        for name, own in spans.items()
        for x in own
        if len(x.shape) > 1
    ]
    return TreeWeights(config, shapes, read, owner), holdings


def _is_conv1d(restored: RestoredSpan) -> bool:
    return restored.span.conv1d and len(restored.shape) > 1


def _spans_by_tensor(model: Model, network: Any) -> dict[str, list[RestoredSpan]]:
    family, _, spec = model.description
    # Not `base_model_prefix`, which transformers 4 has wrong for Gemma 3.
    body = "model." if hasattr(network, "model") else "transformer."
    tensors = {name.removeprefix(body): name for name in network.state_dict()}
    by_tensor = defaultdict(list)
    for weight in model.weights.values():
        owner, suffix = (weight.bias_of, ".bias") if weight.bias_of else (weight, ".weight")
        for matrix in range(weight.stack_shape[0]):
            for spans in family.spellings(spec, owner, matrix):
                names = [tensors.get(span.module + suffix) or tensors.get(span.module, "") for span in spans]
                if all(names):
                    break
            else:
                raise TrtkitError(
                    f"transformers {transformers.__version__} has no place that trtkit knows for {weight.name}. "
                    "Upgrade trtkit, or install an earlier transformers."
                )
            for name, restored in zip(names, restored_spans(weight, matrix, spans), strict=True):
                by_tensor[name].append(restored)
    return by_tensor


def _config(model: Model) -> dict[str, Any]:
    fields = portable_config(model.description, "float32")
    if not transformers_has(model):
        raise TrtkitError(
            f"This needs transformers to run {model.manifest.source}, and transformers {transformers.__version__} has "
            f"no {fields['model_type']} model. Plain rounding of weights needs no such run."
        )
    if fields["model_type"] == "mistral" and fields.get("layer_types"):  # only this class of transformers reads them
        return fields | {"model_type": "ministral", "head_dim": model.description.spec.attention(0).head_size}
    return fields
