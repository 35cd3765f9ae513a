from dataclasses import dataclass
from enum import IntEnum
from fnmatch import fnmatch


class QuantMode(IntEnum):
    NONE = 0
    W8A16 = 1
    FP8 = 2
    W4A16_GPTQ = 3
    NVFP4 = 4

    @classmethod
    def from_quant_algo(cls, quant_algo):
        return cls[quant_algo or "NONE"]


@dataclass
class QuantConfig:
    quant_algo: str | None = None
    group_size: int = 128
    has_zero_point: bool = False
    pre_quant_scale: bool = False


class LayerQuantConfig:
    def __init__(self, *, quant_algo, kv_cache_quant_algo, quantized_layers):
        assert quant_algo == "MIXED_PRECISION" and quantized_layers, "attention takes the first layer's mode"
        self.quantized_layers = {name: QuantConfig(**settings) for name, settings in quantized_layers.items()}

    from_dict = classmethod(lambda cls, config: cls(**config))

    def of(self, module):
        return next((x for pattern, x in self.quantized_layers.items() if fnmatch(module, pattern)), None)
