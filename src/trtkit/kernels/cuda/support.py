"""What the GPU's kernels compute. Anything else is refused. This module imports no GPU library."""

from collections.abc import Iterable

from trtkit.errors import TrtkitError
from trtkit.kernels.cuda.gemm.paths import GEMM_PATHS, Element
from trtkit.model.formats import WeightFormat
from trtkit.model.settings import AllowList, also_by_layer, any_value, unlisted_setting
from trtkit.model.spec import ModelSpec

_UNIFORM: AllowList = {
    **any_value("family", "vocab_size", "hidden_size", "layers", "max_positions", "norm_eps", "tied_head"),
    **any_value("embedding_scale", "residual_scale", "logit_scale", "logit_softcap"),
    "block": ("sequential", "sandwich", "parallel", "parallel_two_norms"),
    "norm": ("rms", "layer"),
    # Attention
    **any_value("heads", "kv_heads", "head_size", "attention_scale", "attention_softcap", "sliding_window"),
    **any_value("qk_norm", "qkv_bias", "out_bias"),
    **any_value("mla", "mla.q_lora_rank", "mla.kv_lora_rank", "mla.qk_nope_head_dim", "mla.v_head_dim", "mla.norm_eps"),
    # Positions
    "positions": ("rope", "learned", "alibi"),
    "rope.scaling": ("none", "linear", "llama3", "yarn", "longrope"),
    **any_value("rope", "rope.dims", "rope.base", "rope.interleaved", "rope.factor", "rope.original_length"),
    **any_value("rope.beta_slow", "rope.beta_fast", "rope.short_factors", "rope.long_factors", "rope.magnitude"),
    # FFN
    "activation": ("silu", "gelu", "gelu_tanh", "relu"),
    **any_value("ffn_width", "gated", "ffn_bias"),
    "experts.scoring": ("softmax", "sigmoid"),
    **any_value("experts", "experts.count", "experts.top_k", "experts.width", "experts.normalize", "experts.scale"),
    **any_value("experts.groups", "experts.top_groups", "experts.shared_width", "experts.shared_gate"),
}

CUDA_SETTINGS: AllowList = also_by_layer(
    _UNIFORM,
    *("block", "norm"),
    *("heads", "kv_heads", "head_size", "attention_scale", "attention_softcap", "sliding_window"),
    *("qk_norm", "qkv_bias", "out_bias", "mla", "rope"),
    *("activation", "ffn_width", "gated", "ffn_bias", "experts"),
)
# By `KvFormat.dtype`, with a scale for each token or a calibrated one.
KV_ELEMENTS: dict[str, Element] = {"auto": "float", "int8": "int8", "fp8": "e4m3"}
CUDA_KV_FORMATS = KV_ELEMENTS.keys()


class _WeightFormats:
    """Those that a kernel reads, and block FP8, which becomes floats as it is uploaded."""

    def __contains__(self, held: object) -> bool:
        return held in GEMM_PATHS or (isinstance(held, WeightFormat) and held.is_block_fp8)


CUDA_WEIGHT_FORMATS = _WeightFormats()


def check_cuda_support(
    spec: ModelSpec, weight_formats: Iterable[WeightFormat] = (), kv_dtypes: Iterable[str] = ()
) -> None:
    unsupported = [
        unlisted_setting(spec, CUDA_SETTINGS),
        *(f"{stored} weights" for stored in weight_formats if stored not in CUDA_WEIGHT_FORMATS),
        *(f"a KV cache in {dtype}" for dtype in kv_dtypes if dtype not in CUDA_KV_FORMATS),
    ]
    if cause := next(filter(None, unsupported), None):
        raise TrtkitError(f"The GPU's kernels do not support {cause}. Try --device cpu.")
