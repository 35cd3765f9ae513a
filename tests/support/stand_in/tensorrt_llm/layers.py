"""Modules that know only their parameters: for each, a shape and a dtype."""

import torch

from tensorrt_llm.quantization import QuantConfig, QuantMode


class Module:
    def __init__(self, **parameters):
        self.parameters = parameters

    def named_modules_with_parent(self, prefix=""):
        for name, child in list(vars(self).items()):
            if isinstance(child, Module):
                yield prefix + name, child, self
                yield from getattr(self, name).named_modules_with_parent(f"{prefix}{name}.")

    def attach(self, path, module):
        name, _, rest = path.partition(".")
        if rest:
            vars(self).setdefault(name, Module()).attach(rest, module)
        else:
            setattr(self, name, module)


class RmsNorm(Module):
    eps: float


class LayerNorm(Module):
    eps: float


class Linear(Module):
    """[out, in], or a stack of experts' matrices."""

    tp_group = "all ranks"

    def quantize(self, mode, steps=(1, 1), settings=None):
        """An integer layer rounds its sizes, in and out, up to `steps`."""
        (*stack, rows, columns), dtype = self.parameters["weight"]
        if mode in (QuantMode.W8A16, QuantMode.W4A16_GPTQ):
            columns, rows = (-(-size // step) * step for size, step in zip((columns, rows), steps, strict=True))
        if mode == QuantMode.W8A16:
            self.parameters["weight"] = (*stack, columns, rows), torch.int8
            self.parameters["per_channel_scale"] = (*stack, rows), dtype
        elif mode == QuantMode.FP8:
            self.parameters["weight"] = (*stack, rows, columns), torch.float8_e4m3fn
            self.parameters["weights_scaling_factor"] = (*stack, 1), torch.float32
            self.parameters["activation_scaling_factor"] = (1,), torch.float32
        elif mode == QuantMode.W4A16_GPTQ:
            assert settings.group_size in (64, 128)
            of_groups = (*stack, columns // settings.group_size, rows), dtype
            self.parameters |= {"weight": ((*stack, columns, rows // 4), dtype), "weights_scaling_factor": of_groups}
            self.parameters |= {"zero": of_groups} if settings.has_zero_point else {}
            self.parameters |= {"prequant_scaling_factor": ((1, columns), dtype)} if settings.pre_quant_scale else {}
        elif mode == QuantMode.NVFP4:
            swizzled = (rows, columns // 16) if stack else (-(-rows // 128) * 128, -(-columns // 64) * 4)
            self.parameters |= {
                "weight": ((*stack, rows, columns // 2), torch.uint8),
                "weights_block_scaling_factor": ((*stack, rows, columns // 16), torch.float8_e4m3fn),
                "weights_block_scaling_factor_interleaved": ((*stack, *swizzled), torch.float8_e4m3fn),
                "activation_global_scaling_factor": ((1,), torch.float32),
                "alpha": (tuple(stack) or (1,), torch.float32),
            } | ({} if stack else {"weights_global_scaling_factor": ((1,), torch.float32)})


class MOE(Module):
    """Its constructor quantizes the routed experts, and makes a shared one anew, in floating point."""

    def __init__(self, matrices, quant_mode):
        super().__init__()
        self.matrices, self.quant_mode, self.group_size, self.zero = matrices, quant_mode, -1, False
        self.weight_dtype = {QuantMode.W8A16: torch.int8, QuantMode.FP8: torch.float8_e4m3fn}.get(quant_mode)
        for path, parameters in matrices.items():
            self.attach(path, Linear(**parameters))
        self.init_experts()

    def init_experts(self):
        for name in ("fc", "proj"):
            self.attach(name, experts := Linear(**self.matrices[name]))
            experts.quantize(self.quant_mode, settings=QuantConfig(None, self.group_size, self.zero))
            if self.quant_mode < QuantMode.W4A16_GPTQ and self.weight_dtype:
                experts.parameters["weight"] = experts.parameters["weight"][0], self.weight_dtype
