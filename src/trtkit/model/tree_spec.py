"""What is stored about a model without a family. Its arithmetic is whatever transformers' class computes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.model.spec import ModelSpec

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
    no_family: str  # why, as a clause


AnySpec = ModelSpec | TreeSpec


def needs_family(owner: str, spec: TreeSpec) -> TrtkitError:
    return TrtkitError(f"This needs a model with a family, and {owner} has none: {spec.no_family}.")


def spec_from_dict(fields: dict[str, Any]) -> AnySpec:
    return TreeSpec(**fields) if "no_family" in fields else ModelSpec.from_dict(fields)
