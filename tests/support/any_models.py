"""A tiny random model of every decoder-only type in the installed transformers, shrunk from its default config.

`python -m support.any_models FOLDER [TYPE ...]` saves each under FOLDER/TYPE, and prints why any cannot be made.
Set HF_HUB_OFFLINE=1 for that: transformers itself asks the hub for kernels when it imports some models.
"""

import itertools
import re
import sys
from pathlib import Path

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.models.auto import modeling_auto

from support.any_model_hints import HINTS, NOT_DECODERS
from support.tiny_tokenizers import save_tokenizer

LAYERS, HIDDEN, VOCABULARY = 4, 128, 320
TOKENS = range(3, 265)  # those of the tokenizer that are not special
_LARGEST_PARAMETER = 5_000_000
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks", "layers", "depth", "encoder_layers")

# The first pattern that matches a whole key gives its value. Widths differ, so that a transposed matrix cannot fit.
_SIZES = {
    "hidden_size|n_embd|d_model|embed_dim|embedding_dim|word_embed_proj_dim|(out|text)_hidden_size": HIDDEN,
    "(projection|output|ple_embed|projector_hidden)_(dim|size)|(encoder|attention|decoder)_hidden_size": HIDDEN,
    r"(moe|\w*expert\w*|shared)_(intermediate|ffn_hidden|hidden)_size|share_expert_dim": 192,
    r"\w*intermediate_size\w*|\w*ffn_dim|ffn_hidden_size|dff|dim_ff|d_inner|mlp_dim": 256,
    "(swa_)?num_key_value_heads|num_kv_heads|kv_n_heads|num_query_groups|linear_num_key_heads": 2,
    "index(er)?_(n|num)_heads": 32,  # with few, many keys score zero, and the choice among them is arbitrary
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 8,
    r"\w*(attention|num|n)_heads|n_head": 4,
    "qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 16,
    r"\w*head_?dim|kv_channels|\w*d_head|dim_head|query_pre_attn_scalar": 32,
    r"\w*lora_rank|hidden_size_per_layer_input|hc_lowrank|router_hidden_size|adapter_rank|moe_latent_size": 64,
    r"(unpadded_|output_)?vocab_size(_per_layer_input)?|\w+_vocab(_size_base)?": VOCABULARY,
    "(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    "num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|o_groups|n_groups": 2,
    "n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|attn_layer_offset": 1,
    "attn_layer_period|n_(input|output|recurrent)_layers|num_layers_per_stack|n_layers_per_attn_res_block": 2,
    r"\w*state_size|mamba_d_state|(mamba_)?chunk_size|time_step_rank|mamba_dt_rank|block_size": 16,
    "(sliding|attention)_window(_size)?|window_size|attention_chunk_size|local_attention|index_topk": 8,
    "max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": 512,
    r"lru_width|hidden_size_global|hidden_dim|\w+_(input|output)_dim|audio_hidden_size|adapter_\w+_(dim|size)": HIDDEN,
    "(base|latent)_channels|codebook_size|num_filters": 32,
    "split_ngram_parts": 2,
}


def _names(mapping):
    return getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES", {})


def decoder_types():
    """With the name of each one's class: for a multimodal type, that of the whole model."""
    classes = {**_names("CAUSAL_LM"), **_names("MULTIMODAL_LM"), **_names("IMAGE_TEXT_TO_TEXT")}
    others = {*_names("MASKED_LM"), *NOT_DECODERS}
    return {kind: name for kind, name in sorted(classes.items()) if kind not in others}


def tiny_config(kind):
    config_class = transformers.CONFIG_MAPPING[kind]
    fields = _shrunk(config_class().to_dict(), LAYERS, itertools.count(VOCABULARY - 1, -1))
    return config_class.from_dict(_merged(fields, HINTS.get(kind, {})))


def _merged(fields, hints):
    """A hint of `...` leaves the field to the config's class."""
    for key, hint in hints.items():
        if hint is ...:
            fields.pop(key, None)
        else:
            nested = isinstance(hint, dict) and isinstance(fields.get(key), dict)
            fields[key] = _merged(fields[key], hint) if nested else hint
    return fields


def _shrunk(fields, layers, spare_tokens):
    depth = next((fields[key] for key in _DEPTH if isinstance(fields.get(key), int)), 0)
    by_layer = {key: x for key, x in fields.items() if isinstance(x, list) and depth > 4 and len(x) == depth}
    kept = _one_of_each_kind([x for x in by_layer.values() if len(set(map(str, x))) <= 4], depth, layers)
    small = {}
    for key, value in fields.items():
        if isinstance(value, dict) and key != "per_layer_config" and (key.endswith("_config") or "model_type" in value):
            is_text = re.search("text|language|llm|thinker", key)
            value = _shrunk(value, layers if is_text else 2, spare_tokens)
            value = _merged(value, HINTS.get(value.get("model_type"), {}))
        elif key == "per_layer_config" and value:
            own = {int(index): settings for index, settings in value.items()}
            value = {new: _shrunk(own[old], layers, spare_tokens) for new, old in enumerate(kept) if old in own}
        elif key in by_layer and value == list(range(depth)):
            value = list(range(len(kept)))
        elif key in by_layer:
            value = [_size(key.removesuffix("_per_layer"), value[index]) for index in kept]
        elif key == "downsample_channels":
            value = [HIDDEN] * len(value)
        elif key in _DEPTH and isinstance(value, int):
            value = len(kept)
        elif re.search("_token_(id|index)$", key) and value is not None:
            usual = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
            value = usual[key] if key in usual else next(spare_tokens)
        else:
            value = _size(key, value)
        small[key] = value
    if small.get("num_key_value_heads") and fields["num_key_value_heads"] == fields.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "qk_rope_head_dim" in small and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def _size(key, value):
    if type(value) is not int or value <= 0:
        return value
    return next((min(size, value) for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)


def _one_of_each_kind(settings, depth, least):
    first = {}
    for index in range(depth):
        first.setdefault(str([values[index] for values in settings]), index)
    kept = list(first.values())
    return sorted(kept + [index for index in range(depth) if index not in kept][: max(least - len(kept), 0)])


def tiny_model(kind):
    def refuse_large(module, name, parameter):
        if parameter.numel() > _LARGEST_PARAMETER:
            raise ValueError(f"{type(module).__name__}.{name} is still {list(parameter.shape)}")

    torch.manual_seed(0)
    with register_module_parameter_registration_hook(refuse_large):
        model = getattr(transformers, decoder_types()[kind])._from_config(tiny_config(kind)).eval()
    _enliven(model)
    return model


@torch.no_grad()
def _enliven(model):
    """As initialized, norms are all alike, biases and gates are zero, and matrices hardly move the residual."""
    for name, tensor in model.named_parameters():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1 and not name.endswith("A_log"):
            tensor.normal_(std=0.08)
        else:
            tensor.nan_to_num_(0, 0, 0).add_(torch.randn_like(tensor), alpha=0.1)
    for name, tensor in model.named_buffers():
        if name.endswith("correction_bias"):
            tensor.normal_(std=0.1)


def sample_windows(count=2, length=24):
    return torch.randint(TOKENS.start, TOKENS.stop, (count, length), generator=torch.Generator().manual_seed(1))


def save_tiny_model(kind, folder):
    """In bfloat16 and under the names of the released files. Raises if transformers cannot run it."""
    model = tiny_model(kind)
    with torch.no_grad():
        logits = getattr(model, "thinker", model)(input_ids=sample_windows(1), use_cache=False).logits
    if not logits.isfinite().all():
        raise ValueError("its logits are not finite")
    model.to(torch.bfloat16).save_pretrained(folder)
    if kind == "qwen2_5_omni":
        torch.save({}, folder / "spk_dict.pt")  # its voices, without which transformers does not load it
    return save_tokenizer(folder)


def from_pretrained(folder, dtype=torch.float32, **options):
    """transformers' own reading of a folder, which is what the tests compare with."""
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder, dtype=dtype, **options).eval()


def main(root, *kinds):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for kind in kinds or decoder_types():
        try:
            if kinds or not (Path(root) / kind / "tokenizer.json").exists():
                save_tiny_model(kind, Path(root) / kind)
        except Exception as error:
            print(f"{kind}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
