"""What a model's config alone says about its text decoder, as plain data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

# "recurrent" is the input and output projections of a state-space, linear-attention or convolution mixer.
# "other" is whatever was not recognized, and stays in floating point, as do routers and embeddings.
MatrixRole = Literal["ffn", "expert", "shared_expert", "router", "attention", "recurrent", "embedding", "head", "other"]


@dataclass(frozen=True)
class MatrixParameter:
    """A matrix of the text decoder, or a stack of them, as transformers holds it in memory."""

    name: str
    shape: tuple[int, ...]
    role: MatrixRole
    layer: int | None  # an index into `Outline.layers`
    transposed: bool  # its last two axes are [in, out], as in GPT-2's Conv1D, and not [out, in]
    input_group: str  # the first of the matrices that are known to multiply the same input
    part: str  # the same for matrices that a runtime fuses, and that must therefore have one format


@dataclass(frozen=True)
class Outline:
    """Names are paths in the module tree of the transformers release that made it, not names in files."""

    model_type: str
    architecture: str  # the class that was built
    decoder: str
    layers: tuple[str, ...]
    embedding: str
    head: str
    ties: Mapping[str, str]  # from a parameter to the one whose values it shares
    towers: tuple[str, ...]  # modules that text does not go through: encoders, projectors, draft heads
    vocab_size: int
    hidden_size: int
    max_positions: int | None  # None where the config sets no limit
    parameter_count: int  # of the text decoder and its head, with tied parameters counted once
    matrices: Mapping[str, MatrixParameter]

    @property
    def tied_head(self) -> bool:
        return self.ties.get(self.head) == self.embedding

    def in_tower(self, name: str) -> bool:
        return is_inside(name, self.towers)

    def elements(self, role: MatrixRole) -> int:
        return sum(math.prod(x.shape) for x in self.matrices.values() if x.role == role and x.name not in self.ties)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Outline:
        matrices = {name: MatrixParameter(**x | {"shape": tuple(x["shape"])}) for name, x in fields["matrices"].items()}
        return cls(**{**fields, "matrices": matrices, **{key: tuple(fields[key]) for key in ("layers", "towers")}})


def is_inside(name: str, modules: tuple[str, ...]) -> bool:
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))
