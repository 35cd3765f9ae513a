"""The config, the parameters that it calls for, and the loader."""

import copy
import json
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

from tensorrt_llm.layers import MOE, LayerNorm, Linear, Module, RmsNorm
from tensorrt_llm.quantization import QuantMode
from tensorrt_llm.strict import API, PARAMETERS, check_names

_LOADER_QUANTIZES = ("qkv.weight", "dense.weight", "fc.weight", "proj.weight", "gate.weight")


def shuffle(codes, quant_type, activation_type):
    """Not the real permutation, but like it one that the bytes do not show."""
    assert codes.dtype == torch.int8 and quant_type in (torch.int8, torch.quint4x2)
    assert activation_type == torch.float16 and codes.is_contiguous()
    assert codes.ndim in (2, 3) and codes.shape[-2] % 64 == 0 and codes.shape[-1] % 32 == 0
    return codes.flip(-2) ^ -128


def unshuffle(codes):
    return (codes ^ -128).flip(-2)


def swizzle(scales):
    """Like the real one, it pads each matrix to tiles of 128 x 4, reorders it, and returns one long vector."""
    assert scales.dtype == torch.uint8
    return torch.nn.functional.pad(scales, (0, -scales.shape[-1] % 4, 0, -scales.shape[-2] % 128)).flip(-1).flatten()


if not hasattr(torch.ops.trtllm, "preprocess_weights_for_mixed_gemm"):
    torch.library.define(
        "trtllm::preprocess_weights_for_mixed_gemm", "(Tensor a, ScalarType b, ScalarType c) -> Tensor"
    )
    torch.library.impl("trtllm::preprocess_weights_for_mixed_gemm", "cpu", shuffle)
    torch.library.define("trtllm::block_scale_interleave", "(Tensor a) -> Tensor")
    torch.library.impl("trtllm::block_scale_interleave", "cpu", swizzle)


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
        scaling = fields.get("rotary_scaling") or {"type": "none"}
        assert scaling["type"] in API["rotary_scaling"]
        assert scaling["type"] != "dynamic" or "alpha" in scaling, "its dynamic scaling is another one, with an alpha"
        self.mapping = SimpleNamespace(**fields["mapping"], rank=0)
        self.architecture, self.logits_dtype = fields["architecture"], fields["logits_dtype"]
        self.algorithm, self.quantization = fields["quantization"]["quant_algo"], None
        assert fields["quantization"]["kv_cache_quant_algo"] in (None, "INT8", "FP8")

    from_dict = classmethod(lambda cls, config: cls(config))

    @classmethod
    def from_json_file(cls, config_file):
        return cls(json.loads(Path(config_file).read_text()))

    def set_rank(self, rank):
        self.mapping.rank = rank

    def excludes(self, name):
        return any(fnmatchcase(name, pattern) for pattern in self.fields["quantization"]["exclude_modules"])


def _sizes(fields):
    """The names that `parameters.json` gives to dimensions. Some classes ignore head_size, and split evenly."""
    mapping, moe = SimpleNamespace(**fields["mapping"]), fields.get("moe", {})
    tp, hidden, all_heads = mapping.tp_size, fields["hidden_size"], fields["num_attention_heads"]
    heads, kv_heads = all_heads // tp, -(-fields["num_key_value_heads"] // tp)
    widths = {
        "ffn/tp": fields["intermediate_size"] // tp,
        "ffn/moe_tp": fields["intermediate_size"] // mapping.moe_tp_size,
        "expert/moe_tp": fields.get("moe_intermediate_size", 0) // mapping.moe_tp_size,
        "shared/tp": moe.get("shared_expert_intermediate_size", 0) // tp,
        "qwen_shared/tp": fields.get("moe_shared_expert_intermediate_size", 0) // tp,
    }
    sizes = widths | {f"2*{name}": 2 * width for name, width in widths.items()}
    for prefix, size in (("", fields["head_size"]), ("even_", hidden // all_heads)):
        sizes |= {f"{prefix}q": heads * size, f"{prefix}qkv": (heads + 2 * kv_heads) * size}
    return sizes | {
        "1": 1,
        "hidden": hidden,
        "head": fields["head_size"],
        "vocab": fields["vocab_size"],
        "vocab/tp": -(-fields["vocab_size"] // tp),
        "positions": fields["max_position_embeddings"],
        "experts": moe.get("num_experts", 0),
        "experts/ep": moe.get("num_experts", 0) // mapping.moe_ep_size,
    }


def _float_parameters(config):
    """For each module of the config's rank, the shape and dtype of each parameter."""
    fields, known, mapping = config.fields, PARAMETERS[config.architecture], config.mapping
    stage, (each, longer) = mapping.rank // mapping.tp_size, divmod(fields["num_hidden_layers"], mapping.pp_size)
    outside = known["outside_layers"].items()
    named = {name: dims for name, dims in outside if stage == (0 if "embedding" in name else mapping.pp_size - 1)}
    usual = known[f"layer {json.dumps([fields[switch] for switch in known['switches']])}"]
    for local in range(each + (stage < longer)):
        layer = known.get("first_layer", usual) if stage == local == 0 else usual
        named |= {f"transformer.layers.{local}.{name}": dims for name, dims in layer.items()}

    modules, sizes = defaultdict(dict), _sizes(fields)
    for name, dims in named.items():
        module, _, parameter = name.rpartition(".")
        dtype = getattr(torch, "float32" if "router" in name else fields["dtype"])
        modules[module][parameter] = tuple(sizes[dim] for dim in dims.split()), dtype
    return modules


class Model(Module):
    def __init__(self, config):
        super().__init__()
        self.config, modules = config, _float_parameters(config)
        fixed_epsilons = PARAMETERS[config.architecture]["fixed_epsilons"]
        for path, parameters in modules.items():
            if len(parameters["weight"][0]) == 1:
                module = (LayerNorm if "bias" in parameters else RmsNorm)(**parameters)
                module.eps = fixed_epsilons.get(path.rpartition(".")[2], config.fields["norm_epsilon"])
            else:
                module = Linear(**parameters)
            self.attach(path, module)
        for block in [path.removesuffix("router") for path in modules if path.endswith("router")]:
            matrices = {path.removeprefix(block): x for path, x in modules.items() if path.startswith(block)}
            self.attach(block[:-1], MOE(matrices, QuantMode(0)))
        for path, module, _ in self.named_modules_with_parent():
            if path.endswith("attention") and config.fields["quantization"]["kv_cache_quant_algo"]:
                module.parameters = {f"kv_cache{x}_scaling_factor": ((1,), torch.float32) for x in ("", "_rcp")}
        if config.algorithm:
            self._quantize(QuantMode[config.algorithm])
        elif config.quantization:
            self._quantize_by_layer(config.quantization)

    def _quantize_by_layer(self, layers):
        """It reaches only linear layers. Routed experts are left as some other layer's mode made them."""
        for name, module, parent in self.named_modules_with_parent():
            if isinstance(module, MOE):
                module.quant_mode = QuantMode[next(iter(layers.quantized_layers.values())).quant_algo]
            elif isinstance(module, Linear) and not isinstance(parent, MOE) and (settings := layers.of(name)):
                tile = max(64, settings.group_size) if settings.quant_algo == "W4A16_GPTQ" else 64
                steps = (tile, tile * self.config.mapping.tp_size)[:: 1 if name.endswith(("proj", "dense")) else -1]
                module.quantize(QuantMode[settings.quant_algo], steps, settings)

    def prepare_inputs(self):
        pass

    def _quantize(self, mode):
        step = 64 * self.config.mapping.tp_size
        for name, module, _ in self.named_modules_with_parent():
            is_excluded = self.config.excludes(name)
            if isinstance(module, MOE):
                # For INT8, a hook puts the mode back after the exclusion has cleared it.
                own_mode = QuantMode(0) if is_excluded and mode == QuantMode.FP8 else mode
                self.attach(name, MOE(module.matrices, own_mode))
            elif isinstance(module, Linear) and len(module.parameters["weight"][0]) == 2 and not is_excluded:
                assert (name, mode) != ("lm_head", QuantMode.W8A16), "a quantized head bypasses the plugin"
                # Both of the whole matrix's sizes are rounded up to 64 a rank.
                module.quantize(mode, (64, step) if name.endswith(("proj", "dense")) else (step, 64))

    def named_parameters(self):
        modules = self.named_modules_with_parent()
        return {f"{path}.{name}": x for path, module, _ in modules for name, x in module.parameters.items()}

    @property
    def epsilons(self):
        return {name: module.eps for name, module, _ in self.named_modules_with_parent() if hasattr(module, "eps")}

    @classmethod
    def from_checkpoint(cls, ckpt_dir, rank=None, config=None, *, preprocess_weights_hook=None):
        if rank is not None:
            config.set_rank(rank)
        weights = load_file(Path(ckpt_dir) / f"rank{config.mapping.rank}.safetensors")
        if preprocess_weights_hook:
            weights = preprocess_weights_hook(weights)
        for name, tensor in list(weights.items()):
            if name.endswith("kv_cache_scaling_factor"):
                weights[name.replace("_scaling", "_rcp_scaling")] = 1 / tensor
            if config.algorithm == "W8A16" and any(x in name for x in _LOADER_QUANTIZES) and not config.excludes(name):
                assert tensor.dtype == torch.int8, f"the loader would quantize {name} by its own rule"
        model = cls(config)
        model.load(weights, from_pruned=False)
        return model

    def load(self, weights, from_pruned=False):
        found = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in weights.items()}
        if differences := set(found.items()) ^ set(self.named_parameters().items()):
            raise RuntimeError(f"Missing, extra, mis-shaped or mis-typed tensors: {sorted(map(str, differences))[:4]}")
        for name, (shape, dtype) in found.items():
            assert dtype != torch.float8_e4m3fn or not name.endswith("weight") or shape[-1] % 16 == shape[-2] % 16 == 0
        for name, module, _ in self.named_modules_with_parent():
            is_4_bit = "alpha" in module.parameters or module.parameters.get("weights_scaling_factor", [[1]])[0][-1] > 1
            if name.endswith("shared_expert.proj") and is_4_bit and self.config.mapping.tp_size > 1:
                assert module.tp_group is None, "a 4-bit layer all-reduces it, and the block does so again"
        self.weights = weights


MODEL_MAP = dict.fromkeys(PARAMETERS.keys() - {"about"}, Model)
