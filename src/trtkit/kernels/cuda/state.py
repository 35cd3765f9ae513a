"""What stays on the device between steps: weights, position tables, KV pages and the tokens last drawn."""

from collections.abc import Mapping, Sequence

import torch

from trtkit.kernels.cuda.attention.kv_write import DeviceKvPages
from trtkit.kernels.cuda.gemm.cublas import suits_cublas
from trtkit.kernels.cuda.weights import DeviceWeights
from trtkit.kernels.panels import check_packed, packed_magnitudes
from trtkit.model.kv_format import KvFormat
from trtkit.model.kv_plan import LayerCache, plan_kv_cache
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.positions import alibi_slopes, rope_table
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight

_CODE_DTYPES = {"int8": torch.int8, "fp8": torch.uint8}


def plan_pages(spec: ModelSpec, stored: Mapping[str, Weight], kv_format: KvFormat) -> list[LayerCache]:
    """A layer that 8 bits would harm keeps the model's own type."""
    check_packed(spec, stored)
    return plan_kv_cache(packed_magnitudes(spec, stored), kv_format, ["auto"])


def block_bytes(spec: ModelSpec, dtype: torch.dtype, kv_plan: Sequence[LayerCache]) -> int:
    quantized = spec.kv_values_per_token + 2 * (1 if spec.mla else spec.kv_heads) * 4  # codes and scales
    plain = spec.kv_values_per_token * dtype.itemsize
    return BLOCK_SIZE * sum(quantized if layer.dtype in _CODE_DTYPES else plain for layer in kv_plan)


def working_bytes(spec: ModelSpec, weights: DeviceWeights, tokens: int, logit_rows: int) -> int:
    """A bound on what one step allocates."""
    item = weights.dtype.itemsize
    layer_matrices = [matrix for name, matrix in weights.matrices.items() if name != "head"]
    copies = spec.experts.top_k if spec.experts else 1
    widest = max(
        (matrix.rows + matrix.outputs + matrix.inputs) * (copies if matrix.values.ndim == 3 else 1)
        for matrix in layer_matrices
    )
    heads = spec.heads * (spec.kv_values_per_token if spec.mla else spec.head_size)
    activations = tokens * ((widest + 2 * heads) * item + 4 * spec.hidden_size * 4)
    widened = item * max(
        matrix.rows * matrix.inputs
        if matrix.scales is not None and suits_cublas(matrix, logit_rows if name == "head" else tokens)
        else 0
        for name, matrix in weights.matrices.items()
    )
    return activations + widened + 3 * logit_rows * spec.vocab_size * 4


class DeviceState:
    def __init__(
        self,
        spec: ModelSpec,
        weights: DeviceWeights,
        limits: Limits,
        num_blocks: int,
        kv_plan: Sequence[LayerCache] = (),
    ) -> None:
        """Without `kv_plan`, the cache has the model's own type."""
        self.spec, self.weights, device = spec, weights, weights.device
        self.angles = {
            rope: torch.from_numpy(rope_table(rope, limits.max_seq_len)).to(device)
            for rope in {layer.mixer.rope for layer in spec.layer_specs}
            if rope
        }
        self.slopes = torch.from_numpy(alibi_slopes(spec)).to(device) if spec.positions == "alibi" else None
        self.drawn = torch.zeros(limits.max_batch_size, dtype=torch.int32, device=device)  # by slot
        kv_plan = kv_plan or [LayerCache("auto")] * spec.layers
        self.pages = [_empty_pages(spec, weights, num_blocks, layer) for layer in kv_plan]


def _empty_pages(spec: ModelSpec, weights: DeviceWeights, num_blocks: int, layer: LayerCache) -> DeviceKvPages:
    heads, widths = spec.kv_heads, (spec.head_size, spec.head_size)
    if spec.mla:
        heads, widths = 1, (spec.mla.kv_lora_rank, spec.kv_values_per_token - spec.mla.kv_lora_rank)
    shape, dtype = (num_blocks, heads, BLOCK_SIZE), _CODE_DTYPES.get(layer.dtype, weights.dtype)
    keys, values = (torch.empty((*shape, width), dtype=dtype, device=weights.device) for width in widths)
    if layer.dtype not in _CODE_DTYPES:
        return DeviceKvPages(keys, values)
    key_scales, value_scales = (keys.new_empty(shape, dtype=torch.float32) for _ in widths)
    factors, bias = (
        None if table is None else torch.tensor(table, dtype=torch.float32, device=weights.device).contiguous()
        for table in (layer.key_factors, layer.key_bias)
    )
    return DeviceKvPages(keys, values, key_scales, value_scales, layer.scale, factors, bias)
