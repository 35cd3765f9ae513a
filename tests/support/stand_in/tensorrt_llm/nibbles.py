"""4-bit codes, two in a byte, with the first in its low half."""

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _nibbles(packed, axis):
    pairs, axis = packed.view(torch.uint8).long(), axis % packed.ndim
    return torch.stack([pairs & 15, pairs >> 4], axis + 1).flatten(axis, axis + 1)


def int4_values(packed, axis):
    return ((_nibbles(packed, axis) ^ 8) - 8).float()


def fp4_values(packed):
    return torch.cat([_E2M1, -_E2M1])[_nibbles(packed, -1)]
