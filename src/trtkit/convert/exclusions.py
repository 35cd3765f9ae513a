"""`exclude_modules`: the patterns by which TensorRT-LLM learns which matrices a recipe leaves in floating point."""

from __future__ import annotations

from trtkit.model.families import Description
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo, inventory
from trtkit.storage.placement import Placement

# The engine backend matches a pattern against both module and tensor names, so each ends in a star.
_NEVER_QUANTIZED = ["*embedding*", "*router*", "*shared_expert_gate*"]
_MLA_EXPANSIONS = ["*kv_b_proj*", "*k_b_proj_trans*"]


def checkpoint_exclusions(spec: ModelSpec, layout: Layout, recipe: Recipe) -> list[str]:
    """For the one config.json of a checkpoint.

    Layer numbers restart in each pipeline stage, so it has only the patterns that hold in all of them. Where that is
    too few, a stock loader stops at a missing scale. With too many, it would take codes for floats.
    """
    first, *others = _by_stage(spec, layout, recipe, float_head=False)
    return [pattern for pattern in first if all(pattern in other for other in others)]


def engine_exclusions(spec: ModelSpec, layout: Layout, recipe: Recipe, stage: int) -> list[str]:
    """For the ranks of one pipeline stage of an engine, whose head is always in floating point."""
    return _by_stage(spec, layout, recipe, float_head=True)[stage]


def hf_exclusions(model: Description, recipe: Recipe) -> list[str]:
    """For the PyTorch backend, by Hugging Face's names. Its head too is always in floating point.

    Routed experts and MLA go as a whole, as that backend fuses and renames their modules. So does attention that has
    no quantized part.
    """
    family, _, spec = model
    excluded = {"lm_head"}
    weights = inventory(spec).values()
    partly_quantized = {weight.layer for weight in weights if weight.role == "attention" and recipe.covers(weight)}
    for weight in weights:
        if len(weight.shape) == 1 or weight.role == "head" or recipe.covers(weight):
            continue
        whole = "experts" if weight.routed else "self_attn"
        singly = weight.role == "attention" and weight.layer in partly_quantized
        for span in family.spellings(spec, weight, 0)[0]:
            parent, found, _ = span.module.partition(f".{whole}.")
            excluded.add(f"model.{parent}.{whole}*" if found and not singly else f"model.{span.module}")
    return sorted(excluded)


def _by_stage(spec: ModelSpec, layout: Layout, recipe: Recipe, *, float_head: bool) -> list[list[str]]:
    weights = inventory(spec).values()
    quantized_roles = {weight.role for weight in weights if recipe.covers(weight)}
    common = []
    if "attention" not in quantized_roles:
        common.append("*attention*")
    elif any(weight.role == "mla" for weight in weights):
        common += _MLA_EXPANSIONS
    if float_head or "head" not in quantized_roles:
        common.append("*lm_head*")
    common += _NEVER_QUANTIZED

    named_singly = {"ffn"} | (quantized_roles & {"attention"})
    kept = [weight for weight in weights if weight.role in named_singly and not recipe.covers(weight)]
    if not kept:
        return [common] * layout.pp
    placement = Placement(spec, layout)
    return [common + _patterns(kept, placement, stage * layout.tp) for stage in range(layout.pp)]


def _patterns(kept: list[WeightInfo], placement: Placement, rank: int) -> list[str]:
    modules, expert_modules = set(), set()
    for weight in kept:
        for piece in placement.pieces[weight.name]:
            if piece.rank == rank:
                module = piece.tensor.removesuffix(".weight")
                modules.add(module)
                if weight.routed:
                    expert_modules.add(module.rpartition(".")[0])
    # No star in front: the fusion of gate and up understands only prefixes.
    # Routed experts are switched together, by the exact name of the module that holds them.
    return [f"{module}*" for module in sorted(modules)] + sorted(expert_modules)
