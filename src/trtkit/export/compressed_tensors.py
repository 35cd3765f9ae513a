"""Which models the loaders of compressed-tensors can take. They would give a matrix that they miss random values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from trtkit.convert.hf_layout.stacks import expert_tensors
from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.model.formats import WeightFormat
from trtkit.model.recipe import Recipe
from trtkit.model.weights import WeightInfo
from trtkit.progress import note

if TYPE_CHECKING:
    from trtkit.convert.module_tree.model import TreeModel

_CONV1D = "is a Conv1D, and compressed-tensors quantizes only Linear modules"
_STACK = "holds all the experts in one tensor, and its loaders cannot take them singly, as compressed-tensors has them"


def check_loadable(model: Model, recipe: Recipe) -> None:
    """`recipe` is the model's, or the one that it is about to get."""
    covered = {name: own for name, weight in model.weights.items() if (own := recipe.quantized_format_of(weight))}
    if obstacle := _tree_obstacle(model.tree, covered) if model.tree else _family_obstacle(model, covered):
        raise TrtkitError(f"Cannot export {model.manifest.source}: {obstacle}. Use --format modelopt, or --quant none.")
    experts = {own for name, own in covered.items() if model.weights[name].routed}
    if len(experts) > 1 or any(own.has_zero_points or own.group_scale_type == "e4m3" for own in experts):
        note(
            "This export is for vLLM and SGLang. transformers 5.27 misreads routed experts that have zero points, "
            "are NVFP4, or differ in format from layer to layer."
        )


def held_format(model: Model, weight: WeightInfo) -> WeightFormat:
    """transformers has renamed GPT-NeoX's head, and would give it random values if the files had codes for it."""
    is_renamed = weight.role == "head" and len(model.description.family.modules("head")) > 1
    return (Recipe() if is_renamed else model.manifest.recipe).format_of(weight, model.manifest.dtype)


def _family_obstacle(model: Model, covered: Mapping[str, WeightFormat]) -> str | None:
    family, _, spec = model.description
    for name in covered:
        for span in family.spellings(spec, model.weights[name], 0)[0]:
            if span.conv1d or len(span.shape) > 2:
                return f"{span.module} {_CONV1D if span.conv1d else _STACK}"
    return None


def _tree_obstacle(tree: TreeModel, covered: Mapping[str, WeightFormat]) -> str | None:
    from trtkit.convert.module_tree.conversions import NameRules
    from trtkit.convert.module_tree.skeleton import build_skeleton

    weights = [tree.weights[name] for name in covered]
    if conv1d := next((weight for weight in weights if weight.transposed and len(weight.shape) == 2), None):
        return f"{conv1d.module} {_CONV1D}"
    stacks = {expert_tensors(weight.name, 0)[0]: weight.name for weight in weights if len(weight.shape) > 2}
    # transformers swaps Llama 4's experts for single ones, just for this layout.
    if not stacks or tree.outline.model_type in ("llama4", "llama4_text"):
        return None
    network = build_skeleton(tree.config, tree.name)
    _, unmatched = NameRules(network, network.state_dict()).group(stacks)
    return next((f"{stacks[single]} {_STACK}" for single in unmatched), None)
