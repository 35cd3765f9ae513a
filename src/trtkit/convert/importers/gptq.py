"""GPTQ's and AWQ's layouts, as AutoGPTQ, GPTQModel, AutoAWQ and AutoRound write them.

Each has `qweight`, `qzeros` and `scales`, with inputs along the first axis, and unsigned codes in 32-bit words. A word
of GPTQ's `qweight` holds consecutive inputs. Every other word holds outputs: GPTQ's in order, and AWQ's interleaved.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.importers import readers
from trtkit.convert.importers.module_tensors import INT32, ModuleTensors, whole
from trtkit.convert.importers.patterns import Patterns, by_steps
from trtkit.convert.importers.quantization import (
    MAX_GROUP_SIZE,
    WHOLE_ROW,
    Quantization,
    integer_format,
    refuse_unread,
    strings,
)
from trtkit.convert.importers.quantized_tensor import QuantizedTensor
from trtkit.model.families.config import Config
from trtkit.model.formats import WeightFormat, to_float32

# GPTQ's first version stores each zero point less one.
Packing = Literal["gptq", "gptq_v2", "awq"]
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of its eight outputs is
# How the codes were found, or how a loader should run them.
_HARMLESS = (
    "quant_method", "method", "meta", "provider", "autoround_version", "lm_head",
    "damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "mse", "v2",
    "v2_alpha", "dataset", "tokenizer", "batch_size", "model_seqlen", "pad_token_id", "cache_block_outputs",
    "block_name_to_quantize", "module_name_preceding_first_block", "modules_in_block_to_quantize",
    "model_name_or_path", "model_file_base_name", "backend", "use_cuda_fp16", "use_exllama", "disable_exllama",
    "exllama_config", "max_input_length", "do_fuse", "fuse_max_seq_len", "modules_to_fuse",
    "amp", "iters", "lr", "minmax_lr", "nsamples", "seqlen", "train_bs", "gradient_accumulate_steps",
    "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "low_gpu_mem_usage", "scale_dtype",
    "quant_block_list", "to_quant_block_names", "regex_config",
    "act_data_type", "act_dynamic", "act_group_size", "act_sym",  # they go with act_bits
)  # fmt: skip


class _PackedIntegers(Quantization):
    markers = (".qweight", ".qzeros")

    def __init__(self, config: Config, title: str, packing: Packing) -> None:
        super().__init__(config, title)
        self._packing = packing
        self._usual = self._scheme(config)
        # The first that matches a module holds. None stands for floats.
        self._overrides: list[tuple[Patterns, WeightFormat | None]] = []
        dynamic = config.section("dynamic")
        for key in dynamic.fields:
            expression = key[2:] if key.startswith(("+:", "-:")) else key
            scheme = None if key.startswith("-:") else self._overridden(config, dynamic.section(key))
            self._overrides.append((Patterns(config.owner, expressions=[expression]), scheme))
        extra = config.section("extra_config")
        for key in extra.fields:
            is_name = re.fullmatch(r"[\w.]+", key)  # or else a regular expression
            patterns = (
                Patterns(config.owner, [key]) if is_name else Patterns(config.owner, expressions=[f".*?(?:{key})"])
            )
            self._overrides.append((patterns, self._overridden(config, extra.section(key))))
        self._excluded = by_steps(config.owner, strings(config, "modules_to_not_convert"))
        config.require({"pack_dtype": "int32", "is_marlin_format": False})
        refuse_unread(config, _HARMLESS)

    def _scheme(self, config: Config) -> WeightFormat:
        """Its group index is only what the config allows: a module may turn out to need none."""
        config.require({"data_type": "int"})
        if (bits := config.count("act_bits", 16)) < 16:
            self._leave_out(f"activations to {bits} bits")
        size = WHOLE_ROW if config.get("group_size") == -1 else config.count("group_size", 128, most=MAX_GROUP_SIZE)
        symmetric = config.flag("sym", not config.flag("zero_point", self._packing == "awq"))
        own = integer_format(config, "bits", size, symmetric=symmetric)
        if self._packing == "awq" and own.bits != 4:
            raise config.error("AWQ's layout is only for 4 bits")
        return replace(own, has_group_index=config.flag("desc_act"))

    def _overridden(self, config: Config, override: Config) -> WeightFormat | None:
        if override.count("bits", self._usual.bits) >= 16:
            return None
        merged = Config({**config.fields, **override.fields}, config.owner)
        scheme = self._scheme(merged)
        refuse_unread(override, (*_HARMLESS, *merged.read))
        return scheme

    def _fold(self, module: ModuleTensors) -> QuantizedTensor:
        own = next((scheme for patterns, scheme in self._overrides if patterns.match(module.name)), self._usual)
        if own is None:
            raise module.contradiction(" is quantized, and the config leaves it out")
        stored, per_word = module.take_codes(".qweight", INT32), 32 // own.bits
        (columns, rows), words = stored.info.shape, readers.stored_rows(stored, transposed=True)
        if self._packing == "awq":
            rows, codes = rows * per_word, readers.expanded(words, per_word, _awq_outputs)
        else:
            columns, codes = columns * per_word, readers.converted(words, lambda x: readers.unpack_words(x, own.bits))

        shape, groups = (rows, columns), own.groups(columns)
        scales = readers.group_scales(module.take_group_scales(".scales", own, (groups, rows)), transposed=True)
        zeros = module.take(".qzeros", [INT32], (groups, -(-rows // per_word)))
        zero_points = readers.expanded(
            readers.stored_rows(zeros, transposed=True), per_word, lambda x: to_float32(self._zero_points(x, own.bits))
        )
        if not own.has_zero_points and self._zero_points(whole(zeros).T, own.bits)[:rows].view(np.uint8).any():
            raise module.contradiction(f".qzeros is not that of symmetric codes in the format {self._packing}")
        index = None
        if module.has(".g_idx") or (own.has_group_index and groups > 1):
            index = module.take_group_index(".g_idx", own, shape)
        if index and not own.has_group_index:
            raise module.contradiction(".g_idx reorders its inputs, and desc_act is not set")
        return QuantizedTensor(
            f"{module.name}.weight",
            shape,
            replace(own, has_group_index=index is not None),
            module.taken,
            codes,
            group_scales=scales,
            zero_points=zero_points if own.has_zero_points else None,
            group_index=index,
        ).simplified(has_negative_scales=module.has_negative_scales)

    def _zero_points(self, words: NDArray[Any], bits: int) -> NDArray[Any]:
        """From [words, groups] to [outputs, groups]."""
        if self._packing == "awq":
            return _awq_outputs(words)
        if self._packing == "gptq":
            # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next one.
            words = words + np.int32(0x11111111 if bits == 4 else 0x01010101)
        return readers.unpack_words(words.T, bits).T


class Gptq(_PackedIntegers):
    def __init__(self, config: Config) -> None:
        known: dict[str, Packing] = {"gptq": "gptq", "gptq_v2": "gptq_v2"}
        packing = config.choice("checkpoint_format", known, config.choice("format", known, "gptq"))
        config.require({"format": packing})
        super().__init__(config, "GPTQ", packing)


class Awq(_PackedIntegers):
    def __init__(self, config: Config) -> None:
        # GEMV, Marlin and the original llm-awq each pack in another way.
        for key in ("version", "format", "checkpoint_format"):
            config.choice(key, {"gemm": None, "GEMM": None}, "gemm")
        if config.get("backend") == "llm-awq":
            raise config.error("its backend is llm-awq, and only AutoAWQ's GEMM layout is supported")
        super().__init__(config, "AWQ", "awq")


class AutoRound(_PackedIntegers):
    def __init__(self, config: Config) -> None:
        known: dict[str, Packing] = {
            "auto_round": "gptq_v2",
            "auto_round:gptqmodel": "gptq_v2",
            "auto_round:auto_gptq": "gptq",
            "auto_round:auto_awq": "awq",
        }
        super().__init__(config, "AutoRound", config.choice("packing_format", known))


def _awq_outputs(words: NDArray[Any]) -> NDArray[Any]:
    """From [words, n] to [outputs, n]."""
    codes = readers.unpack_words(words, 4).reshape(*words.shape, len(_AWQ_PLACES))
    return codes.transpose(0, 2, 1)[:, _AWQ_PLACES].reshape(-1, words.shape[1])
