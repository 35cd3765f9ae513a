"""What stays on the device between steps: weights, position tables, KV pages and the tokens last drawn."""

import torch

from trtkit.kernels.cuda.cache_write import Pages
from trtkit.kernels.cuda.weights import DeviceWeights
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.positions import alibi_slopes, rope_table
from trtkit.model.spec import ModelSpec


def block_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    return spec.layers * BLOCK_SIZE * spec.kv_values_per_token * dtype.itemsize


def working_bytes(spec: ModelSpec, weights: DeviceWeights, tokens: int, logit_rows: int) -> int:
    """A bound on what one step allocates."""
    item = weights.dtype.itemsize
    layer_matrices = [matrix for name, matrix in weights.matrices.items() if name != "head"]
    copies = spec.experts.top_k if spec.experts else 1
    widest = max(
        (matrix.rows + matrix.outputs + matrix.inputs) * (copies if matrix.values.ndim == 3 else 1)
        for matrix in layer_matrices
    )
    heads = spec.heads * (spec.kv_values_per_token if spec.latent else spec.head_size)
    activations = tokens * ((widest + 2 * heads) * item + 4 * spec.hidden_size * 4)
    widened = max(matrix.rows * matrix.inputs for matrix in layer_matrices) * item
    return activations + widened + 3 * logit_rows * spec.vocab_size * 4


class DeviceState:
    def __init__(self, spec: ModelSpec, weights: DeviceWeights, limits: Limits, num_blocks: int) -> None:
        self.spec, self.weights, device = spec, weights, weights.device
        self.angles = {
            rope: torch.from_numpy(rope_table(rope, limits.max_seq_len)).to(device)
            for rope in (spec.rope, spec.window_rope)
            if rope
        }
        self.slopes = torch.from_numpy(alibi_slopes(spec)).to(device) if spec.positions == "alibi" else None
        self.drawn = torch.zeros(limits.max_batch_size, dtype=torch.int32, device=device)  # by slot

        heads, widths = spec.kv_heads, (spec.head_size, spec.head_size)
        if spec.latent:
            heads, widths = 1, (spec.latent.kv_rank, spec.kv_values_per_token - spec.latent.kv_rank)
        shapes = [(num_blocks, heads, BLOCK_SIZE, width) for width in widths]
        self.pages = [
            Pages(*(torch.empty(shape, dtype=weights.dtype, device=device) for shape in shapes))
            for _ in range(spec.layers)
        ]
