"""Copies between host and device that wait for nothing."""

from typing import Any

import torch
from numpy.typing import NDArray


def staged(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """A copy in memory that `device` can read while the host goes on."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def send(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    return staged(array, device).to(device, non_blocking=True)
