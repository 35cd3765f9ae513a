"""A PEFT LoRA adapter, merged into its base model's rows as they are read."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.source_tensors import SourceTensor, equal, open_tensors
from trtkit.convert.tensor_names import unwrapped
from trtkit.errors import TrtkitError
from trtkit.model.families.config import Config
from trtkit.model.formats import is_weight_float, to_float32
from trtkit.storage.files import read_json
from trtkit.storage.hub import Repository
from trtkit.storage.source import ADAPTER_CONFIG, ADAPTER_FILES, local_folder
from trtkit.storage.text_files import GENERATION_CONFIG, TOKENIZER_FILES

_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.default)?(\.weight)?")
# Any other setting that is switched on may make the adapter more than a sum of low-rank updates.
_KNOWN_SETTINGS = frozenset({
    # Read here.
    "peft_type", "task_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights",
    # The tensors themselves show these.
    "r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias",
    "modules_to_save", "fan_in_fan_out", "ensure_weight_tying",
    # These matter only to training, or to a start or variant that another setting names.
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config",
    "lora_dropout", "megatron_core", "qalora_group_size", "astra_config", "corda_config", "eva_config",
    "loftq_config", "lora_ga_config",
})  # fmt: skip
# The starts that leave the base model as it is. PiSSA, OLoRA, CorDA and their like take their factors out of it.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_CLASSIFYING_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


@dataclass(frozen=True)
class Update:
    """`scale * left @ right`. With `magnitudes` (DoRA), each updated row is then given that length."""

    left: SourceTensor
    right: SourceTensor
    scale: float
    transposed: bool = False  # an embedding's factors are stored transposed
    magnitudes: SourceTensor | None = None

    def check(self, shape: tuple[int, ...]) -> None:
        for factor in (self.left, self.right, self.magnitudes):
            if factor and not is_weight_float(factor.dtype):
                raise TrtkitError(
                    f"The adapter's {factor.name} is not float32, float16 or bfloat16. Give the unquantized adapter."
                )
        left, right = (factor.info.shape[:: -1 if self.transposed else 1] for factor in (self.left, self.right))
        fits = len(left) == len(right) == 2 and left[1] == right[0] and (left[0], right[1]) == shape
        if not fits or (self.magnitudes and self.magnitudes.info.shape != shape[:1]):
            raise TrtkitError(
                f"The adapter's {self.left.name} does not fit the model's matrix of shape {list(shape)}. "
                "Give the base model that the adapter was trained on."
            )

    def apply(self, values: NDArray[Any], rows: range) -> NDArray[np.float32]:
        left, right = to_float32(self.left.read(rows, conv1d=self.transposed)), to_float32(self.right.read())
        merged: NDArray[np.float32] = (left * np.float32(self.scale)) @ (right.T if self.transposed else right)
        merged += to_float32(values)
        if self.magnitudes:
            merged *= (to_float32(self.magnitudes.read(rows)) / np.linalg.norm(merged, axis=1))[:, None]
        return merged


class Adapter:
    """`updates` go by module. `replacements` are the whole tensors that were trained or saved along with them."""

    def __init__(self, adapter: str | Path) -> None:
        self.folder = _locate(adapter)
        self.name = str(self.folder if local_folder(adapter) else adapter)
        self._config = _read_config(self.folder, self.name)
        path = next((self.folder / name for name in ADAPTER_FILES if (self.folder / name).is_file()), None)
        if path is None:
            raise TrtkitError(
                f"{self.name} has {ADAPTER_CONFIG}, but no {ADAPTER_FILES[0]}. Add that or, if the adapter is already "
                f"merged into whole weights there, remove {ADAPTER_CONFIG}."
            )
        self.files = [self.folder / ADAPTER_CONFIG, path]
        self.replacements: dict[str, SourceTensor] = {}
        factors: dict[str, dict[str, SourceTensor]] = {}
        for key, tensor in open_tensors([path]).items():
            if match := _FACTOR.fullmatch(key):
                factors.setdefault(match[1], {})[match[2]] = tensor
            else:
                self.replacements[key] = tensor
        self.updates = {module: self._update(module, parts) for module, parts in factors.items()}
        if not self.updates:
            raise TrtkitError(
                f"{path} holds no LoRA factors. Save the adapter again, with the PEFT model's save_pretrained."
            )

    def _update(self, module: str, parts: dict[str, SourceTensor]) -> Update:
        magnitudes = {"magnitude_vector"} if self._config.flag("use_dora") else set()
        if parts.keys() == {"A", "B"} | magnitudes:
            return Update(parts["B"], parts["A"], self._scale(parts["A"]), magnitudes=parts.get("magnitude_vector"))
        if parts.keys() == {"embedding_A", "embedding_B"}:
            return Update(parts["embedding_A"], parts["embedding_B"], self._scale(parts["embedding_A"]), True)
        raise TrtkitError(
            f"The adapter {self.name} has {', '.join(sorted(parts))} for {module}, which cannot be merged. "
            "Merge it with PEFT's merge_and_unload(), and convert the result."
        )

    def _scale(self, first_factor: SourceTensor) -> float:
        module = unwrapped(first_factor.name).removeprefix("base_model.model.").rpartition(".lora_")[0]
        patterns, alpha = self._config.section("alpha_pattern"), self._config.number("lora_alpha", 8)
        try:
            pattern = next((key for key in patterns.fields if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error as error:
            raise self._config.error(f"alpha_pattern has a key that is no regular expression ({error})") from error
        rank = max(first_factor.info.rows, 1)
        alpha = alpha if pattern is None else patterns.number(pattern)
        return alpha / (math.sqrt(rank) if self._config.flag("use_rslora") else rank)


def combined(adapters: Sequence[Adapter]) -> tuple[dict[str, list[Update]], dict[str, SourceTensor]]:
    """The updates and replacements of all. Updates add up, as when PEFT has all the adapters active."""
    updates: dict[str, list[Update]] = {}
    replacements: dict[str, SourceTensor] = {}
    for adapter in adapters:
        shared = adapter.replacements.keys() & replacements.keys()
        if key := next(
            (key for key in sorted(shared) if not equal(adapter.replacements[key], replacements[key])), None
        ):
            raise _clash(adapters, f"more than one replaces {replacements[key].name}")
        replacements |= adapter.replacements
        for module, update in adapter.updates.items():
            updates.setdefault(module, []).append(update)
    if any(len(each) > 1 and any(update.magnitudes for update in each) for each in updates.values()):
        raise _clash(adapters, "DoRA's updates do not add up")
    return updates, replacements


def _clash(adapters: Sequence[Adapter], reason: str) -> TrtkitError:
    return TrtkitError(
        f"Cannot merge {' and '.join(adapter.name for adapter in adapters)} together: {reason}. Merge them in turn "
        "with PEFT's merge_and_unload(), and convert the result."
    )


def _locate(adapter: str | Path) -> Path:
    if folder := local_folder(adapter):
        return folder
    repository = Repository(str(adapter), ADAPTER_CONFIG)
    if ADAPTER_CONFIG not in repository.files:
        raise _not_an_adapter(str(adapter))
    weights = [name for name in ADAPTER_FILES if name in repository.files][:1]
    repository.fetch([*weights, *TOKENIZER_FILES, GENERATION_CONFIG])
    return repository.open()


def _read_config(folder: Path, name: str) -> Config:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise _not_an_adapter(name)
    config = Config(read_json(folder / ADAPTER_CONFIG), f"the adapter {name}")
    config.require({"peft_type": "LORA"})
    if config.get("task_type") in _CLASSIFYING_TASKS:
        raise config.error(f"it was trained for {config.get('task_type')}, not to generate text")
    if (start := str(config.get("init_lora_weights", True)).lower()) not in _PLAIN_STARTS:
        raise config.error(
            f"init_lora_weights is {start}, and such a start changes the base model. Call merge_and_unload() on the "
            "model that was trained and convert the result, or save the adapter as a plain LoRA with "
            "save_pretrained(path_initial_model_for_weight_conversion=...)"
        )
    if setting := next((key for key, value in config.fields.items() if value and key not in _KNOWN_SETTINGS), None):
        raise config.error(
            f"{setting} is not supported. Merge it with PEFT's merge_and_unload(), and convert the result"
        )
    return config


def _not_an_adapter(name: str) -> TrtkitError:
    return TrtkitError(f"{name} has no {ADAPTER_CONFIG}. Give a PEFT LoRA adapter's folder or hub id.")
