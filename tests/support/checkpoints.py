"""A checkpoint's weights read whole, which the product never needs."""

from dataclasses import replace

import numpy as np


def whole_weight(checkpoint, name):
    """In the shape that the inventory gives."""
    shape = checkpoint.inventory[name].shape
    if len(shape) < 3:
        return checkpoint.block(name)
    matrices = [checkpoint.block(name, matrix=matrix) for matrix in range(shape[0])]
    scales = np.stack([matrix.scales for matrix in matrices]) if matrices[0].format.quantized else None
    return replace(matrices[0], values=np.stack([matrix.values for matrix in matrices]), scales=scales)


def whole_weights(checkpoint):
    return {name: whole_weight(checkpoint, name) for name in checkpoint.inventory}
