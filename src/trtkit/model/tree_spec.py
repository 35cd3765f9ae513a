"""What is stored about a model in the Hugging Face layout. Its arithmetic is whatever transformers' class computes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.model.parallelism import Layout
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo

NO_POSITION_LIMIT = 2**24  # for a config that sets none, as those of recurrent and ALiBi models do


@dataclass(frozen=True)
class TreeSpec:
    """A summary of the text decoder, as transformers' module tree showed it."""

    model_type: str
    architecture: str  # the class that config.json names
    vocab_size: int
    hidden_size: int
    layers: int
    max_positions: int
    default_length: int  # less than that where longer sequences would change RoPE, and with it every short reply
    tied_head: bool
    parameter_count: int  # without towers and draft heads
    has_experts: bool
    no_family: str  # why it had none when this was made, as a clause; empty if it had one
    tower_parameters: int = 0


AnySpec = ModelSpec | TreeSpec


def needs_family(owner: str, spec: TreeSpec) -> TrtkitError:
    if not spec.no_family:
        return TrtkitError(f"This needs TensorRT-LLM's checkpoint layout, and {owner} keeps that of Hugging Face.")
    return TrtkitError(f"This needs a model with a family, and {owner} has none: {spec.no_family}.")


def check_split(layout: Layout, spec: TreeSpec, weights: Iterable[WeightInfo]) -> None:
    """The tensors stay whole, and TensorRT-LLM splits them as it loads. Only it knows how its own class divides."""
    for option, size in (("tp", layout.tp), ("pp", layout.pp), ("ep", layout.ep)):
        if not isinstance(size, int) or size < 1:
            raise TrtkitError(f"{option} must be a whole number of at least 1, not {size!r}.")
    if layout.pp > spec.layers:
        raise TrtkitError(f"pp {layout.pp} is more than the model's {spec.layers} layers.")
    if layout.ep > 1 and not spec.has_experts:
        raise TrtkitError("ep splits a mixture of experts, and this model has none. Use tp or pp.")
    if layout.tp % layout.ep:
        raise TrtkitError(f"This model cannot be split at tp {layout.tp}: ep {layout.ep} does not divide it.")
    for weight in weights:
        width, ranks = weight.shape[-1], layout.tp // (layout.ep if weight.routed else 1)
        if weight.role in ("ffn", "attention") and weight.row_parallel and width % ranks:
            raise TrtkitError(
                f"This model cannot be split at tp {layout.tp}: the {width} columns of {weight.name} do not divide "
                "evenly."
            )


def spec_from_dict(fields: dict[str, Any]) -> AnySpec:
    return TreeSpec(**fields) if "no_family" in fields else ModelSpec.from_dict(fields)
