"""Gives torch's float32 GEMMs the full width of an AMD processor, where its default library, MKL, uses half."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trtkit.kernels.cpu.jit.target import host


@contextmanager
def gemms_in_onednn() -> Iterator[None]:
    """Allowing bfloat16 is what sends them to oneDNN. That rounds only where there is AMX, which is ruled out here."""
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    try:
        if host().cpu.startswith("znver") and host().lanes == 16:
            settings.fp32_precision = "bf16"
            if not _is_exact():
                settings.fp32_precision = before
        yield
    finally:
        settings.fp32_precision = before


def _is_exact() -> bool:
    values = torch.full((256, 256), 1 + 2**-20)
    return torch.equal(values @ torch.eye(256), values)
