"""The decoder's operations that only the CPU kernels have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn, TypeVar

from trtkit.errors import TrtkitError

Rows = TypeVar("Rows")


class DeclinedOps:
    """Completes a backend's `Ops`. Its allow-list lacks the settings that lead to those that raise."""

    def keep_logit_rows(self, values: Sequence[Rows]) -> Sequence[Rows]:
        return values

    def add(self, rows: object, updates: Sequence[object], scale: float = 1.0, scalar: str | None = None) -> NoReturn:
        _decline("a sum without a norm")

    def delta_net(self, qkvz: object, ba: object, layer: int) -> NoReturn:
        _decline("Gated DeltaNet")

    def mamba(self, projected: object, layer: int) -> NoReturn:
        _decline("Mamba-2")

    def layer_embeddings(self, projected: object) -> NoReturn:
        _decline("per-layer embeddings")

    def gate_embedding(self, gate: object, embeddings: object, layer: int) -> NoReturn:
        _decline("per-layer embeddings")


def _decline(operation: str) -> NoReturn:
    raise TrtkitError(f"These kernels cannot compute {operation}.")
