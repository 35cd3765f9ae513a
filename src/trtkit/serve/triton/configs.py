"""Each model's config.pbtxt, built with Triton's protobuf schema."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from tritonclient.grpc import model_config_pb2 as schema

from trtkit.runtime.trtllm.options import Abilities, kv_cache_options
from trtkit.serve.triton import contract
from trtkit.serve.triton.contract import BACKEND_MODEL, ENGINE, VERSION, Tensor
from trtkit.storage.engine_folder import EngineFolder

MOUNT = PurePosixPath("/models")  # the repository, inside the container


def front_config(name: str, options: Mapping[str, object]) -> schema.ModelConfig:
    """It has the batch axis that clients of NVIDIA's ensemble send, but requests share steps without one."""
    return _config(name, "python", 1, contract.FRONT_INPUTS, contract.FRONT_OUTPUTS, options)


def backend_config(stored: EngineFolder, kv_cache_tokens: int | None) -> schema.ModelConfig:
    abilities, limits = Abilities.of(stored, logits=False), stored.limits
    held = replace(limits, max_seq_len=min(limits.max_seq_len, kv_cache_tokens or limits.max_seq_len))
    cache = kv_cache_options(stored, abilities, held, kv_cache_tokens)
    parameters = {
        "gpt_model_type": "inflight_fused_batching",
        "gpt_model_path": MOUNT / BACKEND_MODEL / VERSION / ENGINE,
        "batch_scheduler_policy": "guaranteed_no_evict",
        "exclude_input_in_output": True,
        "enable_chunked_context": abilities.paged_context,
        # The backend takes no cache salt, so one caller could time which prompts another has sent.
        "enable_kv_cache_reuse": False,
        "max_tokens_in_paged_kv_cache": cache["max_tokens"],
        "max_attention_window_size": ",".join(map(str, cache["max_attention_window"] or ())) or None,
    }
    tensors = (contract.BACKEND_INPUTS, contract.BACKEND_OUTPUTS)
    config = _config(BACKEND_MODEL, "tensorrtllm", limits.max_batch_size, *tensors, parameters)
    for tensor in config.input:
        if -1 in tensor.dims:
            tensor.allow_ragged_batch = True
        else:
            tensor.reshape.SetInParent()  # to a scalar
    return config


def _config(
    name: str,
    backend: str,
    max_batch_size: int,
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    parameters: Mapping[str, object],
) -> schema.ModelConfig:
    config = schema.ModelConfig(name=name, backend=backend, max_batch_size=max_batch_size)
    config.model_transaction_policy.decoupled = True
    # One instance holds the one scheduler, and chooses its devices itself.
    config.instance_group.add(count=1, kind=schema.ModelInstanceGroup.KIND_CPU)
    for key, tensor in inputs.items():
        config.input.add(
            name=key,
            data_type=f"TYPE_{tensor.type}",
            dims=tensor.dims,
            optional=not tensor.required,
            allow_ragged_batch=tensor.ragged,
        )
    for key, tensor in outputs.items():
        config.output.add(name=key, data_type=f"TYPE_{tensor.type}", dims=tensor.dims)
    for key, value in parameters.items():
        if value is not None:
            config.parameters[key].string_value = str(value).lower() if isinstance(value, bool) else str(value)
    return config
