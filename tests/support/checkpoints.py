"""A checkpoint's weights read whole, which the product never needs."""

from dataclasses import replace

import numpy as np


def whole_weight(checkpoint, name):
    """In the shape that the inventory gives."""
    shape = checkpoint.inventory[name].shape
    if len(shape) < 3:
        return checkpoint.block(name)
    matrices = [checkpoint.block(name, matrix=matrix) for matrix in range(shape[0])]
    arrays = [name for name, value in vars(matrices[0]).items() if isinstance(value, np.ndarray)]
    return replace(matrices[0], **{name: np.stack([getattr(matrix, name) for matrix in matrices]) for name in arrays})


def matrix_of(weight, matrix):
    """One matrix of a stack, or a weight that is none."""
    if weight.values.ndim < 3:
        return weight
    return replace(weight, **{name: x[matrix] for name, x in vars(weight).items() if isinstance(x, np.ndarray)})


def whole_weights(checkpoint):
    return {name: whole_weight(checkpoint, name) for name in checkpoint.inventory}
