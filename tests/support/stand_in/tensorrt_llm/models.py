"""The config, the parameters that it calls for, and the loader."""

import copy
import json
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

from tensorrt_llm.strict import API, check_names
from trtkit.model.layout import Layout, Placement
from trtkit.model.manifest import read_manifest

_LOADER_QUANTIZES = ("qkv.weight", "dense.weight", "fc.weight", "proj.weight", "gate.weight")


def shuffle(codes, quant_type, activation_type):
    """Not the real permutation, but like it one that the bytes do not show."""
    assert codes.dtype == quant_type == torch.int8 and activation_type == torch.float16 and codes.is_contiguous()
    assert codes.ndim in (2, 3) and codes.shape[-2] % 64 == 0 and codes.shape[-1] % 32 == 0
    return codes.flip(-2) ^ -128


def unshuffle(codes):
    return (codes ^ -128).flip(-2)


if not hasattr(torch.ops.trtllm, "preprocess_weights_for_mixed_gemm"):
    torch.library.define(
        "trtllm::preprocess_weights_for_mixed_gemm", "(Tensor a, ScalarType b, ScalarType c) -> Tensor"
    )
    torch.library.impl("trtllm::preprocess_weights_for_mixed_gemm", "cpu", shuffle)


class PretrainedConfig:
    def __init__(self, fields):
        self.fields = copy.deepcopy(fields)
        family = API[API["architectures"][fields["architecture"]]]
        undeclared = [name for names in family["required"].values() for name in names]
        # Falcon gets a null rotary_scaling, which the shared attention layer reads as an attribute.
        check_names(fields, [*API["PretrainedConfig"], *family["fields"], *undeclared, "rotary_scaling"], "config")
        assert set(family["required"].get("always", ())) <= set(fields)
        for section in ("mapping", "quantization", "moe"):
            check_names(fields.get(section, ()), API[section], section)
        for key in ("hidden_act", "position_embedding_type"):
            assert fields[key] in API[key]
        assert (fields.get("rotary_scaling") or {"type": "none"})["type"] in API["rotary_scaling"]
        self.mapping = SimpleNamespace(**fields["mapping"], rank=0)
        self.architecture, self.logits_dtype = fields["architecture"], fields["logits_dtype"]
        self.algorithm = fields["quantization"]["quant_algo"]
        assert fields["quantization"]["kv_cache_quant_algo"] in (None, "INT8", "FP8")

    from_dict = classmethod(lambda cls, config: cls(config))

    @classmethod
    def from_json_file(cls, config_file):
        return cls(json.loads(Path(config_file).read_text()))

    def set_rank(self, rank):
        self.mapping.rank = rank

    def excludes(self, name):
        return any(fnmatchcase(name, pattern) for pattern in self.fields["quantization"]["exclude_modules"])


def placement(folder, fields):
    """The golden checkpoints vouch for trtkit's map of float tensors. Widths come from the keys that upstream reads."""
    manifest = read_manifest(Path(folder))
    spec = replace(manifest.spec, ffn_width=fields["intermediate_size"])
    if spec.experts:
        is_llama = API["architectures"][fields["architecture"]] == "LLaMAConfig"
        shared = fields["moe"]["shared_expert_intermediate_size"]
        experts = replace(
            spec.experts,
            width=fields["intermediate_size" if is_llama else "moe_intermediate_size"],
            shared_width=fields["moe_shared_expert_intermediate_size"] if spec.family == "qwen2_moe" else shared,
        )
        spec = replace(spec, experts=experts)
    return spec, Placement(spec, Layout(**manifest.details["layout"]))


def parameters(folder, config):
    """Name: (shape, dtype), for the config's rank."""
    dtype, expected = getattr(torch, config.fields["dtype"]), {}
    has_kv_scales = config.fields["quantization"]["kv_cache_quant_algo"] is not None
    for name, shape in placement(folder, config.fields)[1].shapes[config.mapping.rank].items():
        module, is_routed = name.removesuffix(".weight"), len(shape) == 3
        if has_kv_scales and module.endswith("attention.qkv"):
            expected[module.replace("qkv", "kv_cache_scaling_factor")] = (1,), torch.float32
        switched_by = module.rpartition(".")[0] if is_routed else module
        if len(shape) == 1 or config.algorithm is None or config.excludes(switched_by):
            expected[name] = shape, torch.float32 if "router" in name else dtype
        elif config.algorithm == "W8A16":
            assert module != "lm_head", "a quantized head bypasses the plugin"
            expected[name] = (*shape[:-2], *_int8_sizes(module, shape, config.mapping.tp_size)), torch.int8
            expected[f"{module}.per_channel_scale"] = shape[:-1], dtype
        else:
            assert config.algorithm == "FP8" and shape[-1] % 16 == shape[-2] % 16 == 0
            expected[name] = shape, torch.float8_e4m3fn
            expected[f"{module}.weights_scaling_factor"] = (*shape[:-2], 1), torch.float32
            expected[f"{module}.activation_scaling_factor"] = (1,), torch.float32
    return expected


def _int8_sizes(module, shape, tp):
    """[in, out]. A linear layer rounds both whole sizes up to 64 a rank."""
    if len(shape) == 3:
        return shape[2], shape[1]
    steps = (64, 64 * tp) if module.endswith(("proj", "dense")) else (64 * tp, 64)
    return [-(-size // step) * step for size, step in zip(shape[::-1], steps, strict=True)]


class Model:
    def __init__(self, config, weights):
        self.config, self.weights = config, weights

    @classmethod
    def from_checkpoint(cls, ckpt_dir, rank=None, config=None, *, preprocess_weights_hook=None):
        if rank is not None:
            config.set_rank(rank)
        weights = load_file(Path(ckpt_dir) / f"rank{config.mapping.rank}.safetensors")
        if preprocess_weights_hook:
            weights = preprocess_weights_hook(weights)
        if config.algorithm == "W8A16":
            for name, tensor in weights.items():
                if any(part in name for part in _LOADER_QUANTIZES) and not config.excludes(name):
                    assert tensor.dtype == torch.int8, f"the loader would quantize {name} by its own rule"
        found = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in weights.items()}
        if differences := set(found.items()) ^ set(parameters(ckpt_dir, config).items()):
            raise RuntimeError(f"Missing, extra, mis-shaped or mis-typed tensors: {sorted(map(str, differences))[:4]}")
        return cls(config, weights)


MODEL_MAP = dict.fromkeys(API["architectures"], Model)
