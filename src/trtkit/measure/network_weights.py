"""A `Model`, with or without a family, as the parameters of transformers' network."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers

from trtkit.convert.model import Model
from trtkit.convert.module_tree.model import TreeWeights
from trtkit.convert.module_tree.skeleton import build_skeleton
from trtkit.convert.module_tree.weight_infos import weight_infos
from trtkit.convert.restore import RestoredSpan, restored_spans
from trtkit.errors import TrtkitError
from trtkit.model.families.portable import portable_config
from trtkit.model.weights import Weight, WeightInfo

Block = Callable[[str, range, int], Weight]  # as `Model.block`


class MatrixId(NamedTuple):
    """A weight's or a parameter's name, and which matrix of its stack is meant: 0 if it is no stack."""

    name: str
    matrix: int


def transformers_has(model: Model) -> bool:
    if model.tree:
        return True
    return portable_config(model.description, "float32")["model_type"] in transformers.CONFIG_MAPPING


def text_weights(model: Model) -> dict[str, WeightInfo]:
    """`model.weights` and, as vectors, the other tensors that text goes through, such as convolutions' kernels."""
    if not model.tree:
        return model.weights
    others = (x for name, x in model.tree.weights.items() if x.parameters and name not in model.weights)
    flat = (replace(x, shape=(math.prod(x.shape),), role="vector", transposed=False) for x in others)
    return model.weights | weight_infos(x for x in flat if x.shape[0])


def text_block(model: Model) -> Block:
    """Reads any of `text_weights`."""

    def block(name: str, rows: range, matrix: int) -> Weight:
        if not model.tree or name in model.weights:
            return model.block(name, rows, matrix)
        return Weight.floats(model.tree.read(name).flatten()[rows.start : rows.stop].float().numpy())

    return block


class NetworkWeights:
    """`tree` reads any of `text_weights` through `block` whenever a parameter is loaded, and dequantizes."""

    def __init__(self, model: Model, block: Block) -> None:
        self.tree, holdings = _of_tree(model, block) if model.tree else _of_family(replace(model, block=block))
        # For each matrix of a parameter, the model's matrices that have rows in it, and those that begin in it.
        self.within: dict[MatrixId, dict[MatrixId, None]] = defaultdict(dict)
        self.beginning: dict[MatrixId, dict[MatrixId, None]] = defaultdict(dict)
        for tensor, own, is_first in holdings:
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


def _of_tree(model: Model, block: Block) -> tuple[TreeWeights, list[_Holding]]:
    tree, weights = replace(model, block=block).tree_weights(), text_weights(model)
    read_own = tree.read

    def read(name: str) -> torch.Tensor:
        own = read_own(name)
        # Integers, such as the factors of a hash, may not fit a float.
        if name in model.weights or name not in weights or not own.is_floating_point():
            return own
        return torch.from_numpy(block(name, range(own.numel()), 0).values).view(own.shape)

    tree.read = read
    stacks = (x for x in model.weights.values() if len(x.shape) > 1)
    matrices = (MatrixId(x.name, matrix) for x in stacks for matrix in range(x.stack_shape[0]))
    return tree, [(matrix, matrix, True) for matrix in matrices]


def _of_family(model: Model) -> tuple[TreeWeights, list[_Holding]]:
    """In whichever of the family's spellings this release of transformers holds in memory."""
    config, owner, family = _config(model), model.manifest.source, model.description.family
    spans = _spans_by_tensor(model, build_skeleton(config, owner))

    def read(name: str) -> torch.Tensor:
        tensor = torch.zeros(spans[name][0].shape)  # no weight has the first two of OPT's positions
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
    body = "model." if hasattr(network, "model") else f"{family.holder}."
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
