"""What each tensor in a model's files is, as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from trtkit.convert.module_tree.outline import MatrixRole

# "vector" is norms, biases and buffers. The last three have no part in the logits of text, and are carried over.
StoredRole = MatrixRole | Literal["vector", "tower", "draft", "leftover"]


@dataclass(frozen=True)
class StoredWeight:
    """A tensor as the files hold it. Several may make one parameter, and one may make several."""

    name: str  # as the file spells it
    shape: tuple[int, ...]
    role: StoredRole
    parameters: tuple[str, ...] = ()  # those that it goes into
    layer: int | None = None
    transposed: bool = False  # in the file, its last two axes are [in, out]
    expert: int | None = None  # its index in the parameter, where transformers stacks experts that are stored singly
    input_group: str | None = None  # the same for matrices that multiply one input; of a stack, expert by expert
    part: str | None = None  # the same for matrices that must have one format

    @property
    def is_carried_over(self) -> bool:
        return not self.parameters

    @property
    def module(self) -> str:
        """The name under which ModelOpt's layout puts its scales, or lists it as excluded."""
        return self.name.removesuffix(".weight")

    @property
    def stack_shape(self) -> tuple[int, int, int]:
        """Of a matrix or a stack: [matrices, out, in], whichever way it is stored."""
        rows, columns = reversed(self.shape[-2:]) if self.transposed else self.shape[-2:]
        return math.prod(self.shape[:-2]), rows, columns
