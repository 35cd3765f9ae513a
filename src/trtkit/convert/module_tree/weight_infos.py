"""The tensors of a model's files as `WeightInfo`s, which recipes, the stream and reports go by."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from trtkit.convert.module_tree.outline import Outline
from trtkit.convert.module_tree.stored import StoredRole, StoredWeight
from trtkit.model.weights import Role, WeightInfo

# The head is not among them: ModelOpt's layout and TensorRT-LLM's PyTorch backend keep it in floating point.
_ROLES: dict[StoredRole, Role] = {
    "ffn": "ffn", "expert": "ffn", "shared_expert": "ffn", "attention": "attention", "recurrent": "attention",
    "router": "router", "embedding": "embedding",
}  # fmt: skip
_ROW_PARALLEL = re.compile(
    r"(down_proj|o_proj|out_proj|c_proj|dense|dense_4h_to_h|fc2|fc_out|w2|output_linear)(\.weight)?$"
)
_WIDEST_KERNEL = 8
_ROWS_IN_A_WORD = 8  # some encodings pack that many rows together


@dataclass(frozen=True)
class TreeWeightInfo(WeightInfo):
    """Parts and groups are named after tensors in the files, which no release of transformers changes."""

    stored: StoredWeight = field(kw_only=True)
    first_in_group: str = field(kw_only=True)
    first_in_part: str = field(kw_only=True)

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def input_group(self) -> str:
        return self.first_in_group

    @property
    def part_name(self) -> str:
        return self.first_in_part

    def row_runs(self, *, multiple: int = 1, in_cache: bool = False) -> Iterator[range]:
        return super().row_runs(multiple=max(multiple, _ROWS_IN_A_WORD), in_cache=in_cache)


def weight_infos(
    weights: Iterable[StoredWeight], in_float32: Collection[str] = (), batched: Collection[str] = ()
) -> dict[str, TreeWeightInfo]:
    """In the order of the layers. `batched` names the stacks that have one tensor scale."""
    groups: dict[object, str] = {}
    parts: dict[object, str] = {}
    infos = {}
    for weight in sorted(weights, key=lambda x: (-1 if x.layer is None else x.layer, x.name)):
        name, is_vector = weight.name, len(weight.shape) == 1
        role = "other" if is_vector else _ROLES.get(weight.role, "other")
        # The routed experts of a layer go by the module that holds them.
        part = re.sub(r"(?<=\.experts)\..*", "", weight.module) if weight.role == "expert" else weight.module
        infos[name] = TreeWeightInfo(
            re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", name),
            weight.shape if is_vector else (*weight.shape[:-2], *weight.stack_shape[1:]),
            role,
            weight.layer,
            routed=weight.role == "expert",
            in_float32=name in in_float32,
            row_parallel=bool(_ROW_PARALLEL.search(name)),
            shares_scale=name in batched,
            stored=weight,
            first_in_group=groups.setdefault((weight.input_group or name, role, weight.shape[:-2]), name),
            first_in_part=parts.setdefault((weight.part or name, role), part),
        )
    return infos


def outline_infos(outline: Outline) -> dict[str, TreeWeightInfo]:
    """Of the matrices, where only the config is at hand. These go by their names in memory."""
    weights = (
        StoredWeight(x.name, x.shape, x.role, (x.name,), x.layer, x.transposed, None, x.input_group, x.part)
        for x in outline.matrices.values()
        if x.name not in outline.ties
    )
    return weight_infos(filter(has_rows, weights))


def has_rows(weight: StoredWeight) -> bool:
    """Whether it is a vector, a matrix or a stack of them, and not a scalar or the kernel of a convolution."""
    if len(weight.shape) == 3 and weight.role in ("other", "vector"):
        return min(weight.shape[1:]) > _WIDEST_KERNEL
    return len(weight.shape) in (1, 2, 3) and 0 not in weight.shape


def unclassified(weights: Iterable[WeightInfo]) -> list[TreeWeightInfo]:
    """The matrices that stay in floating point because nothing is known about them."""
    return [x for x in weights if isinstance(x, TreeWeightInfo) and x.stored.role == "other" and len(x.shape) > 1]
