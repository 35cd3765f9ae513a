"""The one place that knows the earlier formats of trtkit.json."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from trtkit.model.families.config import MAX_REPEATS
from trtkit.model.spec import ModelSpec
from trtkit.storage.checksums import json_checksum

FORMAT_VERSION = 3
_ARITHMETIC = ("spec", "dtype", "recipe", "source_config")  # the fields that decide what the model computes
_RENAMED_IN_3 = {
    "latent": "mla", "query_rank": "q_lora_rank", "kv_rank": "kv_lora_rank", "plain_dims": "qk_nope_head_dim",
    "value_dims": "v_head_dim", "slow_turns": "beta_slow", "fast_turns": "beta_fast",
    "attention_cap": "attention_softcap", "logit_cap": "logit_softcap",
}  # fmt: skip


def upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    """Each step takes the fields to the next format. The result has no version."""
    version = fields.pop("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError("its format_version is not one")
    if version < 2:
        for record in fields["files"].values():
            if "checksum" in record:
                record["word_sums"] = record.pop("checksum")
        lora = fields.pop("lora", None)
        fields["adapters"] = [] if lora is None else [lora]
    # A manifest that someone has edited is left to fail its checksum.
    if version < 3 and "spec" in fields and fields.get("checksum") in (None, arithmetic_checksum(fields)):
        fields["spec"] = _spec_with_overrides(_renamed(fields["spec"]))
        fields["checksum"] = fields.get("checksum") and arithmetic_checksum(fields)
    return fields


def arithmetic_checksum(fields: dict[str, Any]) -> str:
    layout = [value for name, value in fields["details"].items() if name == "layout"]
    return json_checksum([fields[name] for name in _ARITHMETIC] + layout)


def _renamed(value: Any) -> Any:
    return {_RENAMED_IN_3.get(key, key): _renamed(x) for key, x in value.items()} if isinstance(value, dict) else value


def _spec_with_overrides(old: dict[str, Any]) -> Any:
    """Before format 3, layers differed through `windows`, `window_rope` and the experts' `first_layer`."""
    windows, window_rope = old.pop("windows"), old.pop("window_rope")
    dense_layers = old["experts"].pop("first_layer") if old["experts"] else 0
    spec = ModelSpec.from_dict(old | {"overrides": []})
    if len(windows) not in (0, spec.layers) or not 0 <= dense_layers <= min(spec.layers, MAX_REPEATS):
        raise ValueError("its spec does not fit its number of layers")
    spec = spec.with_windows(windows).overriding(range(dense_layers), experts=None)
    if window_rope:
        rope = ModelSpec.from_dict(old | {"overrides": [], "rope": window_rope}).rope
        spec = spec.overriding((layer for layer, window in enumerate(windows) if window), rope=rope)
    return json.loads(json.dumps(asdict(spec)))
