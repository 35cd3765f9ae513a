"""Adapters as TensorRT-LLM's PyTorch backend needs them.

Its own reading of a PEFT folder ignores `alpha_pattern`, swaps the halves of a fused gate and up, and knows nothing of
an export's padding. Its kernels want one rank for a whole adapter, and every layer to have the same modules. So each
adapter is written anew in that plainest form, with its scales in B and zeros for what it lacks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from trtkit.model.lora import Factors, Lora
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import weight_name
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.files import read_json, write_json
from trtkit.storage.source import ADAPTER_CONFIG, ADAPTER_FILES, CONFIG
from trtkit.storage.tensorfile import TensorInfo, TensorWriter

_RANK_MULTIPLE = 8  # its grouped GEMMs read 16 bytes at a time
_USUAL_MAX_RANK = 64  # for which its cache's pages are sized


class _Module(NamedTuple):
    target: str  # TensorRT-LLM's name
    path: str  # PEFT's, within a layer
    kind: str  # of the decoder's matrix
    rows: range  # of that matrix
    shape: tuple[int, int]  # in the export
    copies: int = 1  # of each head


class StagedLoras:
    """In a temporary folder, since TensorRT-LLM reads an adapter only when a request first names it."""

    def __init__(self, stored: EngineFolder, loras: Sequence[Lora]) -> None:
        self._spec, self._loras = stored.manifest.family_spec, loras
        self._modules = _targeted(self._spec, read_json(stored.folder / CONFIG), loras)
        self._folder = TemporaryDirectory(prefix="trtkit-loras-")
        for lora_id, lora in enumerate(loras, 1):
            self._write(lora, self._path(lora_id))

    def llm_options(self) -> dict[str, Any]:
        """As plain fields, since the classes that it makes of them have moved between releases."""
        rank, count = max(map(_rank, self._loras)), len(self._loras)
        targets = [module.target for module in self._modules]
        config = {"lora_target_modules": targets, "max_lora_rank": rank, "max_loras": count, "max_cpu_loras": count}
        return {"lora_config": config, "peft_cache_config": {"max_adapter_size": max(rank, _USUAL_MAX_RANK)}}

    def request(self, llmapi: Any, lora_id: int) -> Any:
        """The id is part of the key of each KV block."""
        return llmapi.LoRARequest(self._loras[lora_id - 1].name, lora_id, str(self._path(lora_id)))

    def close(self) -> None:
        self._folder.cleanup()

    def _path(self, lora_id: int) -> Path:
        return Path(self._folder.name, str(lora_id))

    def _write(self, lora: Lora, folder: Path) -> None:
        rank, dtype = _rank(lora), np.dtype(np.float32)
        places = {
            f"base_model.model.model.layers.{layer}.{module.path}": (layer, module)
            for layer in range(self._spec.layers)
            for module in self._modules
        }
        tensors = {}
        for name, (_, module) in places.items():
            tensors[f"{name}.lora_A.weight"] = TensorInfo((rank, module.shape[1]), dtype)
            tensors[f"{name}.lora_B.weight"] = TensorInfo((module.shape[0], rank), dtype)
        folder.mkdir()
        write_json(folder / ADAPTER_CONFIG, {"peft_type": "LORA", "r": rank, "lora_alpha": rank})
        writer = TensorWriter(folder / ADAPTER_FILES[0], tensors)
        for name, (layer, module) in places.items():
            a, b = self._factors(lora, layer, module, rank)
            writer.write(f"{name}.lora_A.weight", a)
            writer.write(f"{name}.lora_B.weight", b)

    def _factors(self, lora: Lora, layer: int, module: _Module, rank: int) -> Factors:
        a, b = np.zeros((rank, module.shape[1]), np.float32), np.zeros((module.shape[0], rank), np.float32)
        for update in lora.updates.get(weight_name(module.kind, layer), ()):
            if module.rows.start in update.rows:  # and so do the rest, as a PEFT module is one or several of these
                own_a, own_b = update.read()
                own_b = own_b[module.rows.start - update.rows.start :][: len(module.rows)] * update.scale
                if module.copies > 1:
                    heads = own_b.reshape(-1, self._spec.head_size, update.rank)
                    own_b = heads.repeat(module.copies, axis=0).reshape(-1, update.rank)
                a[: update.rank, : own_a.shape[1]], b[: len(own_b), : update.rank] = own_a, own_b
        return a, b


def _rank(lora: Lora) -> int:
    most = max(update.rank for updates in lora.updates.values() for update in updates)
    return -(-most // _RANK_MULTIPLE) * _RANK_MULTIPLE


def _targeted(spec: ModelSpec, config: dict[str, Any], loras: Sequence[Lora]) -> list[_Module]:
    """Modules that it runs as one GEMM are targeted all together, or not at all."""
    names = {name for lora in loras for name in lora.updates}
    return [
        module
        for fused in _modules(spec, config)
        if any(weight_name(module.kind, layer) in names for module in fused for layer in range(spec.layers))
        for module in fused
    ]


def _modules(spec: ModelSpec, config: dict[str, Any]) -> Iterator[list[_Module]]:
    """An export may have a wider FFN than the model, and copies of its KV heads."""
    hidden, queries, keys = spec.hidden_size, spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    width, copies = config["intermediate_size"], config["num_key_value_heads"] // spec.kv_heads
    values, kv_shape = queries + keys, (keys * copies, hidden)
    yield [
        _Module("attn_q", "self_attn.q_proj", "qkv", range(queries), (queries, hidden)),
        _Module("attn_k", "self_attn.k_proj", "qkv", range(queries, values), kv_shape, copies),
        _Module("attn_v", "self_attn.v_proj", "qkv", range(values, values + keys), kv_shape, copies),
    ]
    yield [_Module("attn_dense", "self_attn.o_proj", "out", range(hidden), (hidden, queries))]
    yield [
        _Module("mlp_h_to_4h", "mlp.gate_proj", "ffn.gate", range(spec.ffn_width), (width, hidden)),
        _Module("mlp_gate", "mlp.up_proj", "ffn.up", range(spec.ffn_width), (width, hidden)),
    ]
    yield [_Module("mlp_4h_to_h", "mlp.down_proj", "ffn.down", range(hidden), (hidden, width))]
