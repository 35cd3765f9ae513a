"""Builds transformers' model for a config, without weights. No code from the folder or the hub runs."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.integrations import hub_kernels
from transformers.utils import import_utils

from trtkit.errors import TrtkitError
from trtkit.model.families.transformers_classes import decoder_class_name, not_a_decoder

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")

# These choose code to run, which may be on the hub. How the files are quantized is the caller's business.
_DROPPED_FIELDS = ("auto_map", "custom_pipelines", "fusion_config", "quantization_config")
_CHOOSES_KERNELS = re.compile("(attn|experts)_implementation")
_LIMITS = {"layers": 1024, "n_layer": 1024, "experts": 16384}  # by the end of a setting's name


def build_skeleton(fields: Mapping[str, Any], owner: str, dtype: torch.dtype = torch.float32) -> Any:
    """Parameters are on the meta device, and so may buffers be until `compute_buffers` is called."""
    model_class = _model_class(fields, owner)
    plain = _plain(fields, owner)
    try:
        config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(plain)
        if getattr(config, "is_encoder_decoder", False):
            raise not_a_decoder(fields, owner)
        if hasattr(config, "thinker_config"):  # Qwen's omni models: the rest turns the thinker's text into speech
            config = config.thinker_config
            model_class = getattr(
                sys.modules[model_class.__module__], model_class.__name__.replace("For", "ThinkerFor")
            )
        try:
            return _build(model_class, config, dtype)
        except ImportError:
            # A tower needs a package, such as timm, that text does not.
            text = config.get_text_config(decoder=True)
            if text is config or type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                raise
            return _build(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(text)], text, dtype)
    except TrtkitError:
        raise
    except Exception as error:  # a bad setting can raise anything
        raise TrtkitError(
            f"transformers {transformers.__version__} cannot build a {fields['model_type']} model from the config of "
            f"{owner}: {type(error).__name__}: {' '.join(str(error).split())}"
        ) from error


def compute_buffers(network: Any) -> None:
    """Gives values to the buffers that follow from the config, such as RoPE's frequencies."""
    if IS_TRANSFORMERS_4:  # there the constructors compute them
        return
    for tensor in network.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for module in network.modules():
        module._is_hf_initialized = False
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = torch.empty_like(buffer, device="cpu")
    network.initialize_weights()


def _model_class(fields: Mapping[str, Any], owner: str) -> Any:
    name = decoder_class_name(fields, owner)
    # Where the `kernels` package is installed, merely importing GPT-Neo fetches flash attention from the hub.
    with mock.patch.object(import_utils, "is_kernels_available", return_value=False):
        return getattr(transformers, name)


def _plain(fields: Any, owner: str) -> Any:
    """A copy without the settings that choose code, at any depth. Sizes that would take hours to build are refused."""
    if isinstance(fields, list):
        return [_plain(item, owner) for item in fields]
    if not isinstance(fields, Mapping):
        return fields
    if fields.get("__float__") in ("Infinity", "-Infinity", "NaN"):  # as transformers 5 writes what JSON lacks
        return float(fields["__float__"])
    kept = {}
    for key, value in fields.items():
        if key in _DROPPED_FIELDS or _CHOOSES_KERNELS.search(str(key)):
            continue
        limit = next((most for suffix, most in _LIMITS.items() if str(key).endswith(suffix)), None)
        if limit and isinstance(value, int) and value > limit:
            raise TrtkitError(f"The config of {owner} has {key} = {value:,}, and trtkit takes at most {limit:,}.")
        kept[key] = _plain(value, owner)
    return kept


def _build(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    text = config.get_text_config(decoder=True)
    # RWKV would otherwise divide its weights in place, to stay within float16's range.
    if hasattr(text, "rescale_every"):
        text.rescale_every = 0
    if hasattr(text, "use_mamba_kernels"):
        text.use_mamba_kernels = False
    # Only eager attention applies softcapping.
    options = {"attn_implementation": "eager"} if getattr(text, "attn_logit_softcapping", None) else {}
    if not IS_TRANSFORMERS_4:
        options["experts_implementation"] = "eager"  # one GEMM for each expert, whose input can be observed
    with _no_hub_kernels(model_class), _no_weights():
        network = model_class._from_config(config, dtype=dtype, **options)
        network.tie_weights()
    network.config.dtype = dtype  # transformers 4 does not record it
    return network.eval().requires_grad_(False)


@contextmanager
def _no_hub_kernels(model_class: Any) -> Iterator[None]:
    """Where the `kernels` package is installed, some constructors download code from the hub and run it."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(getattr(hub_kernels, "_HUB_KERNEL_MAPPING", {}), clear=True))
        if hasattr(module := sys.modules[model_class.__module__], "is_kernels_available"):
            stack.enter_context(mock.patch.object(module, "is_kernels_available", return_value=False))
        yield


@contextmanager
def _no_weights() -> Iterator[None]:
    """As `from_pretrained` builds a model in each major release."""
    if IS_TRANSFORMERS_4:
        with register_module_parameter_registration_hook(_to_meta), transformers.modeling_utils.no_init_weights():  # type: ignore[attr-defined]
            yield
    else:
        from transformers import initialization

        with torch.device("meta"), getattr(initialization, "meta_device_safe_creation_ops", ExitStack)():
            yield


def _to_meta(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> Any:
    # One that is already there is being tied, and must keep its identity.
    return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
