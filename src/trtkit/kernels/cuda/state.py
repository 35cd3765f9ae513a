"""What stays on the device between steps: weights, position tables, KV pages and the tokens last sampled."""

from collections.abc import Mapping, Sequence

import torch

from trtkit.kernels.cuda.attention.kv_write import DeviceKvPages
from trtkit.kernels.cuda.attention.plan import attention_planners
from trtkit.kernels.cuda.gemm.cublas import suits_cublas
from trtkit.kernels.cuda.support import KV_ELEMENTS, check_cuda_support
from trtkit.kernels.cuda.weights import DeviceWeights
from trtkit.kernels.panels import check_packed, packed_magnitudes
from trtkit.model.cache_spec import CacheSpec
from trtkit.model.kv_format import KvFormat
from trtkit.model.kv_plan import LayerCache, plan_kv_cache
from trtkit.model.layers import AttentionSpec
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.positions import alibi_slopes, rope_table
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight

_CODE_STORAGE = {"int8": torch.int8, "e4m3": torch.uint8}
_FLOAT32_BYTES = 4


def plan_pages(spec: ModelSpec, stored: Mapping[str, Weight], kv_format: KvFormat) -> list[LayerCache]:
    """A layer that 8 bits would harm keeps the model's own type."""
    check_cuda_support(spec, (weight.format for weight in stored.values()), [kv_format.dtype])
    check_packed(spec, stored)
    return plan_kv_cache(packed_magnitudes(spec, stored), kv_format, ["auto"])


def block_bytes(spec: ModelSpec, dtype: torch.dtype, kv_plan: Sequence[LayerCache]) -> int:
    """Of one KV block, in all layers."""
    token_bytes = 0
    for cache, layer in zip(spec.caches, kv_plan, strict=True):
        element = KV_ELEMENTS[layer.dtype]
        storage = _CODE_STORAGE.get(element, dtype)
        token_bytes += cache.bytes_per_token(storage.itemsize, token_scales=element != "float")
    return BLOCK_SIZE * token_bytes


def working_bytes(spec: ModelSpec, weights: DeviceWeights, tokens: int, logit_rows: int) -> int:
    """A bound on what one step allocates."""
    gemm_width = 0  # the most values that one GEMM reads and writes for a token
    scratch = 0  # the largest matrix that is dequantized for cuBLAS
    for name, matrix in weights.matrices.items():
        info = weights.infos[name]
        if matrix.format.quantized and suits_cublas(matrix, logit_rows if info.role == "head" else tokens):
            scratch = max(scratch, matrix.rows * matrix.inputs)
        if info.layer is not None:
            experts = spec.ffn(info.layer).experts
            copies = experts.top_k if experts and info.routed else 1
            gemm_width = max(gemm_width, (matrix.rows + matrix.outputs + matrix.inputs) * copies)
    query_width = max(attention.heads * attention.cache.key_size for attention in spec.attentions.values())

    activations = (tokens * (gemm_width + 2 * query_width) + scratch) * weights.dtype.itemsize
    residuals = 4 * tokens * spec.hidden_size * _FLOAT32_BYTES
    logits = 3 * logit_rows * spec.vocab_size * _FLOAT32_BYTES
    return activations + residuals + logits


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
        kv_plan = kv_plan or [LayerCache("auto")] * spec.layers
        check_cuda_support(spec, kv_dtypes=(layer.dtype for layer in kv_plan))
        self.spec, self.weights, device = spec, weights, weights.device
        attentions = set(spec.attentions.values())
        self.angles = {
            rope: torch.from_numpy(rope_table(rope, limits.max_seq_len)).to(device)
            for rope in {attention.rope for attention in attentions}
            if rope
        }
        self.slopes: dict[AttentionSpec, torch.Tensor] = {
            attention: torch.from_numpy(alibi_slopes(attention)).to(device)
            for attention in attentions
            if attention.alibi
        }
        self.planners, self.plan_of_layer = attention_planners(spec, weights.dtype.itemsize)
        self.most_experts = max((layer.experts.count for layer in spec.layer_specs if layer.experts), default=0)
        self.sampled_tokens = torch.zeros(limits.max_batch_size, dtype=torch.int32, device=device)  # by slot
        self.pages = [
            _empty_pages(cache, layer, weights, num_blocks) for cache, layer in zip(spec.caches, kv_plan, strict=True)
        ]


def _empty_pages(cache: CacheSpec, layer: LayerCache, weights: DeviceWeights, num_blocks: int) -> DeviceKvPages:
    widths = (cache.key_size, cache.value_size)
    if cache.values_in_keys:  # the channels that are both key and value, then the rest of the key
        widths = (cache.value_size, cache.key_size - cache.value_size)
    element = KV_ELEMENTS[layer.dtype]
    shape, storage = (num_blocks, cache.heads, BLOCK_SIZE), _CODE_STORAGE.get(element, weights.dtype)
    keys, values = (torch.empty((*shape, width), dtype=storage, device=weights.device) for width in widths)
    if element == "float":
        return DeviceKvPages(element, keys, values)

    key_scales, value_scales = (keys.new_empty(shape, dtype=torch.float32) for _ in widths)
    factors, bias = (
        None if table is None else torch.tensor(table, dtype=torch.float32, device=weights.device).contiguous()
        for table in (layer.key_factors, layer.key_bias)
    )
    return DeviceKvPages(element, keys, values, key_scales, value_scales, layer.scale, factors, bias)
