"""What transformers' module tree shows of a model without a family."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from trtkit.build.build_input import BuildInput
from trtkit.build.fit import GpuModel
from trtkit.convert.module_tree.weight_infos import TreeWeightInfo, unclassified
from trtkit.inspection.stored import Holding, Stored
from trtkit.model.formats import FLOAT_FORMATS
from trtkit.model.recipe import Recipe
from trtkit.model.tree_spec import TreeSpec
from trtkit.storage.source import Source

Judge = Callable[[str, GpuModel | None], dict[str, str | None]]  # for a --quant and a GPU, each backend's obstacle


@dataclass(frozen=True)
class TreeInspection:
    """Its KV cache and FLOPs are not counted, as only its code knows what each layer keeps and computes."""

    model: str
    kind: str
    family: None
    spec: TreeSpec
    parameters: int
    role_parameters: dict[str, int]
    unclassified: dict[str, int]  # the number of matrices of each name, which stay in floating point
    weight_bytes: dict[str, int]  # by format, without towers
    obstacles: dict[str, str | None]
    stored: Stored | None
    quantized_by: str | None
    bits_per_weight: float | None  # over the matrices that its recipe names
    tp: int
    gpu: GpuModel | None
    gpus: int
    gpu_obstacles: dict[str, dict[str, str | None]]


def inspect_tree(
    source: Source, subject: BuildInput, holding: Holding, card: GpuModel | None, judged: Judge
) -> TreeInspection:
    assert subject.tree
    spec, weights = subject.tree.spec, [x for x in subject.weights.values() if isinstance(x, TreeWeightInfo)]
    matrices = [weight for weight in weights if weight.stored.role != "vector"]
    roles: Counter[str] = Counter()
    for weight in matrices:
        roles[weight.stored.role] += math.prod(weight.shape)
    small = max(spec.parameter_count - roles.total(), 0)  # norms, biases and convolutions

    def size(dtype: str, recipe: Recipe) -> int:
        of_matrices = sum(recipe.format_of(weight, dtype).nbytes(weight.shape) for weight in matrices)
        return of_matrices + FLOAT_FORMATS[dtype].nbytes((small,))

    recipe = holding.recipe
    return TreeInspection(
        model=source.name,
        kind=source.kind,
        family=None,
        spec=spec,
        parameters=spec.parameter_count,
        role_parameters=dict(roles.most_common()) | {"vector": small},
        unclassified=dict(Counter(weight.kind for weight in unclassified(weights))),
        weight_bytes={label: size(*form) for label, form in holding.formats(weights, subject.layout, recipe).items()},
        obstacles=judged(recipe.quant, None),
        stored=holding.stored,
        quantized_by=holding.quantized_by,
        bits_per_weight=recipe.mean_bits(weights, subject.estimated_dtype) if recipe.format else None,
        tp=subject.layout.tp,
        gpu=card,
        gpus=subject.layout.ranks,
        gpu_obstacles={quant: judged(quant, card) for quant in holding.quants} if card else {},
    )
